//! Reads the keys and tokens that the config names, and generates pleat's own.

use std::path::Path;

use anyhow::{Context, bail, ensure};

use super::file::{UpstreamEntry, resolve};
use crate::upstream::{AwsKey, HeldKey, KeyCommand};

/// This prefix lets secret scanners recognise a key.
const KEY_PREFIX: &str = "pleat_";
/// A token has two hex digits for each of these bytes.
const RANDOM_BYTES: usize = 24;

/// A secret, held only as its hash. Comparing two takes constant time.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Secret(blake3::Hash);

impl Secret {
    pub(super) fn new(setting: &str, text: &str) -> anyhow::Result<Self> {
        Ok(Self::of(checked(setting, text)?.as_bytes()))
    }

    pub fn of(offered: &[u8]) -> Self {
        Self(blake3::hash(offered))
    }

    /// The hash in hex, as the store keeps it.
    pub fn stored(&self) -> String {
        self.0.to_string()
    }

    pub(super) fn from_stored(hex: &str) -> Option<Self> {
        hex.parse().ok().map(Self)
    }

    /// Derives another secret, in hex, for one purpose. It does not reveal this one.
    pub fn derive(&self, purpose: &str) -> String {
        blake3::Hash::from(blake3::derive_key(purpose, self.0.as_bytes())).to_string()
    }
}

/// Generates a random secret, in hex.
pub fn random_token() -> anyhow::Result<String> {
    let mut random = [0; RANDOM_BYTES];
    getrandom::fill(&mut random).context("the system has no randomness for a secret")?;
    Ok(random.iter().map(|byte| format!("{byte:02x}")).collect())
}

pub fn is_random_token(text: &[u8]) -> bool {
    text.len() == 2 * RANDOM_BYTES && text.iter().all(u8::is_ascii_hexdigit)
}

pub fn new_client_key() -> anyhow::Result<String> {
    Ok(format!("{KEY_PREFIX}{}", random_token()?))
}

/// Whether the text has the form of a key from `pleat keys add`.
pub fn is_client_key(text: &[u8]) -> bool {
    text.strip_prefix(KEY_PREFIX.as_bytes()).is_some_and(is_random_token)
}

pub(super) fn of_upstream(
    setting: &str,
    entry: &UpstreamEntry,
    folder: &Path,
) -> anyhow::Result<(Option<HeldKey>, Option<AwsKey>)> {
    let command = |name: &str, line: &Option<String>| {
        let parse =
            |line: &String| KeyCommand::new(line, folder).with_context(|| format!("{setting}: {name} cannot be run"));
        line.as_ref().map(parse).transpose()
    };
    let fixed = read(setting, None, entry.key_env.as_deref(), entry.key_file.as_deref(), folder)?;
    let key_command = command("key_command", &entry.key_command)?;
    let aws_command = command("aws_command", &entry.aws_command)?;
    let sources = [fixed.is_some(), key_command.is_some(), aws_command.is_some()];
    ensure!(
        sources.into_iter().filter(|&is_set| is_set).count() <= 1,
        "{setting} names its key twice; keep one of key_env, key_file, key_command and aws_command"
    );
    Ok((
        fixed.map(HeldKey::Fixed).or(key_command.map(HeldKey::Command)),
        aws_command.map(AwsKey::Command).or_else(AwsKey::from_environment),
    ))
}

pub(super) fn read(
    setting: &str,
    literal: Option<&str>,
    variable: Option<&str>,
    path: Option<&Path>,
    folder: &Path,
) -> anyhow::Result<Option<String>> {
    let key = match (literal, variable, path) {
        (None, None, None) => return Ok(None),
        (Some(key), None, None) => key.to_owned(),
        (None, Some(variable), None) => std::env::var(variable)
            .ok()
            .with_context(|| format!("{setting}: key_env names {variable}, which is not set"))?,
        (None, None, Some(path)) => {
            crate::files::read_text(&resolve(folder, path)).with_context(|| setting.to_owned())?
        }
        _ => bail!("{setting} names its key twice; keep one of key, key_env and key_file"),
    };
    checked(setting, &key).map(|key| Some(key.to_owned()))
}

fn checked<'a>(setting: &str, key: &'a str) -> anyhow::Result<&'a str> {
    let key = key.trim();
    ensure!(!key.is_empty(), "{setting}: the key is empty");
    let fits_header = key.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(fits_header, "{setting}: the key must be one word of printable ASCII");
    Ok(key)
}
