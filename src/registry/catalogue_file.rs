//! The catalogue that `pleat models update` saves in the data folder.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};

use pleat_engine::models::{Catalogue, litellm};

use crate::calendar::date_at;
use crate::runtime::{blocking, now};
use crate::upstream::{client_builder, describe, read_body};

const FETCH_WAIT: Duration = Duration::from_mins(2);
const MAX_TABLE_BYTES: usize = 64 << 20;

pub fn path(data_dir: &Path) -> PathBuf {
    data_dir.join("catalogue.tsv")
}

/// Loads the saved catalogue, or the bundled one if that is newer.
pub fn load(data_dir: &Path) -> Catalogue {
    let path = path(data_dir);
    let saved = crate::files::read_text(&path).ok().and_then(Catalogue::from_table);
    if saved.is_none() && path.exists() {
        tracing::warn!("{} is damaged, so the bundled catalogue is used; run `pleat models update`", path.display());
    }
    saved.map_or_else(Catalogue::bundled, Catalogue::over_bundled)
}

/// Fetches a catalogue and saves it. `source` is a URL or a file, in LiteLLM's format or the catalogue's own. Returns
/// how many models it has.
pub async fn update(source: &str, data_dir: &Path) -> anyhow::Result<usize> {
    let text = if source.starts_with("http://") || source.starts_with("https://") {
        let answer = blocking(|| client_builder().timeout(FETCH_WAIT).build())?.get(source).send().await;
        let answer = answer
            .and_then(reqwest::Response::error_for_status)
            .map_err(|error| anyhow!("cannot fetch {source}: {}", describe(error)))?;
        crate::files::text_of(&read_body(answer, MAX_TABLE_BYTES).await?)?
    } else {
        crate::files::read_text(source.as_ref())?
    };
    blocking(|| save(&text, source, data_dir))
}

fn save(text: &str, source: &str, data_dir: &Path) -> anyhow::Result<usize> {
    let unchanged = "the catalogue is unchanged";
    let rows = match Catalogue::from_table(text.to_owned()) {
        Some(catalogue) => catalogue.rows(),
        None => litellm::rows(
            &serde_json::from_str(text).with_context(|| format!("{unchanged}, because {source} is not JSON"))?,
        ),
    };
    anyhow::ensure!(
        !rows.is_empty(),
        "{unchanged}, because {source} lists no chat models; expected LiteLLM's model_prices_and_context_window.json"
    );
    let catalogue = Catalogue::from_rows(&rows, &date_at(now(), 0).to_string(), litellm::CREDIT);
    crate::files::write_whole(&path(data_dir), catalogue.table().as_bytes())?;
    Ok(rows.len())
}
