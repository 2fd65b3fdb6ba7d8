//! Finds an open model's tokenizer: in a folder, in Hugging Face's cache on this machine, or on the hub.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};

use crate::files::read_text;
use crate::runtime::blocking;
use crate::upstream::{client_builder, describe, read_body};
use pleat_wire::tokens::{OpenModel, TokenizerFiles};

/// A tokenizer's files. Only the first is required.
const FILES: [&str; 3] = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"];
const MAX_FILE_BYTES: usize = 128 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// Whether a name has the form `organisation/model`, and so is safe in a URL and a path.
pub fn is_repository(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    name.split_once('/').is_some_and(|(organisation, model)| is_word(organisation) && is_word(model))
}

/// Opens a tokenizer, downloading it if necessary. `name` is a folder, a `tokenizer.json` in one, or a repository.
pub async fn open(name: &str, template: Option<&Path>, data_dir: &Path) -> anyhow::Result<OpenModel> {
    let path = Path::new(name);
    let own = data_dir.join("tokenizers").join(name.replace('/', "--"));
    let has_tokenizer = |folder: &PathBuf| folder.join(FILES[0]).exists();
    let folder = if path.is_dir() {
        path.to_owned()
    } else if let Some(folder) = path.parent().filter(|_| path.is_file()) {
        folder.to_owned()
    } else {
        ensure!(is_repository(name), "{name} is neither a folder nor a Hugging Face name like Qwen/Qwen3-8B");
        let is_complete = |folder: &PathBuf| has_tokenizer(folder) && folder.join(FILES[1]).exists();
        if let Some(cached) = hub_cache(name).filter(is_complete)
            && let Ok(model) = blocking(|| load(name, &cached, template))
        {
            return Ok(model);
        }
        if !has_tokenizer(&own) {
            download(name, &own).await.with_context(|| format!("cannot fetch {name} from Hugging Face"))?;
        }
        own
    };
    blocking(|| load(name, &folder, template))
}

/// Loads a tokenizer's files. A given `template` replaces the folder's own.
fn load(name: &str, folder: &Path, template: Option<&Path>) -> anyhow::Result<OpenModel> {
    let [tokenizer, config, own_template] = FILES.map(|file| folder.join(file));
    let template = template.or(Some(&*own_template).filter(|path| path.exists()));
    let files = TokenizerFiles {
        tokenizer: read_text(&tokenizer)?,
        config: config.exists().then(|| read_text(&config)).transpose()?,
        template: template.map(read_text).transpose()?,
    };
    OpenModel::new(name, &files)
}

fn hub_cache(name: &str) -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let home = variable("HF_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface")));
    let repository = variable("HF_HUB_CACHE").or(home.map(|home| home.join("hub")))?;
    let repository = repository.join(format!("models--{}", name.replace('/', "--")));
    let revision = std::fs::read_to_string(repository.join("refs/main")).ok()?;
    Some(repository.join("snapshots").join(revision.trim()))
}

async fn download(name: &str, folder: &Path) -> anyhow::Result<()> {
    let is_offline = std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| !matches!(&*value, "" | "0" | "false"));
    ensure!(!is_offline, "HF_HUB_OFFLINE is set");
    let hub = std::env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".to_owned());
    let client = blocking(|| client_builder().read_timeout(READ_TIMEOUT).build())?;
    // Download the tokenizer last, so that its presence means that the folder is complete.
    for file in FILES.into_iter().rev() {
        let mut request = client.get(format!("{}/{name}/resolve/main/{file}", hub.trim_end_matches('/')));
        if let Ok(token) = std::env::var("HF_TOKEN") {
            request = request.bearer_auth(token);
        }
        let response = request.send().await.map_err(|error| anyhow!(describe(error)))?;
        let status = response.status();
        if matches!(status.as_u16(), 403 | 404) && file != FILES[0] {
            continue;
        }
        ensure!(status.is_success(), "{file}: {status}; check the name, and set HF_TOKEN for a gated model");
        crate::files::write_whole(&folder.join(file), &read_body(response, MAX_FILE_BYTES).await?)?;
    }
    Ok(())
}
