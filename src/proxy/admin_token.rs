//! Generates the admin token if the operator has set none. It is saved, so that a login survives a restart.

use std::io::Write;
use std::path::Path;

use anyhow::Context;

use crate::config::{is_random_token, random_token};
use crate::files::{create_private_folder, is_private};

const FILE_NAME: &str = "admin-token.v1";

/// Reads the saved token or makes a new one. If it cannot be saved, it lasts only as long as this process.
pub fn read_or_make(data_dir: &Path) -> anyhow::Result<String> {
    let path = data_dir.join(FILE_NAME);
    if let Some(token) = read(&path) {
        return Ok(token);
    }
    let token = random_token().context("cannot make an admin token; set PLEAT_ADMIN_TOKEN")?;
    // If two processes start together, both use the token that was saved first.
    let _ = save(data_dir, &path, &token);
    Ok(read(&path).unwrap_or(token))
}

/// Ignores a file that another user wrote or could have read, because its token is no secret.
fn read(path: &Path) -> Option<String> {
    let text = crate::files::read_text(path).ok().filter(|_| is_private(path))?;
    let token = text.trim();
    is_random_token(token.as_bytes()).then(|| token.to_owned())
}

fn save(data_dir: &Path, path: &Path, token: &str) -> std::io::Result<()> {
    create_private_folder(data_dir)?;
    let mut file = tempfile::NamedTempFile::new_in(data_dir)?;
    writeln!(file, "{token}")?;
    let replaces_unusable_one = path.exists() && read(path).is_none();
    if replaces_unusable_one { file.persist(path) } else { file.persist_noclobber(path) }?;
    Ok(())
}
