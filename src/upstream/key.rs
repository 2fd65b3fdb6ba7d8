//! A provider key that pleat holds: either a fixed one, or a command that prints a short-lived one.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

/// How long the command's output is reused. Most tokens last an hour, but the command may return one that is already
/// old.
const KEPT_FOR: Duration = Duration::from_mins(5);
/// Even after a refusal the output is reused for this long, so that the command does not run for every request.
const KEPT_AT_LEAST: Duration = Duration::from_secs(1);
const COMMAND_WAIT: Duration = Duration::from_secs(30);

pub enum HeldKey {
    Fixed(String),
    Command(KeyCommand),
}

pub struct KeyCommand {
    words: Vec<String>,
    /// The command's last output, and when it ran. Requests that need a new key wait for the same run.
    printed: tokio::sync::Mutex<Option<(String, Instant)>>,
}

impl HeldKey {
    pub(super) async fn get(&self) -> anyhow::Result<String> {
        match self {
            Self::Fixed(key) => Ok(key.clone()),
            Self::Command(command) => command.output().await,
        }
    }
}

impl KeyCommand {
    /// Parses the command. It is split into words as a shell would, but run without one. A relative path starts at
    /// `folder`.
    pub fn new(line: &str, folder: &Path) -> anyhow::Result<Self> {
        let mut words = shlex::split(line).context("it has an unclosed quote")?;
        let program = words.first_mut().context("it is empty")?;
        if program.contains('/') {
            *program = folder.join(&*program).display().to_string();
        }
        ensure!(crate::files::is_program(program), "there is no program {program}; check its name, or give its path");
        Ok(Self { words, printed: tokio::sync::Mutex::default() })
    }

    pub(super) async fn output(&self) -> anyhow::Result<String> {
        let mut printed = self.printed.lock().await;
        if let Some((text, _)) = printed.as_ref().filter(|(_, at)| at.elapsed() < KEPT_FOR) {
            return Ok(text.clone());
        }
        let text = self.run().await.with_context(|| format!("the command for its key, {}, failed", self.words[0]))?;
        Ok(printed.insert((text, Instant::now())).0.clone())
    }

    /// Discards the cached key, because the provider has refused it.
    pub(super) fn forget(&self) {
        if let Ok(mut printed) = self.printed.try_lock() {
            printed.take_if(|(_, at)| at.elapsed() > KEPT_AT_LEAST);
        }
    }

    /// Runs the command. The error can reach a client, so it includes none of the command's output.
    async fn run(&self) -> anyhow::Result<String> {
        let mut command = tokio::process::Command::new(&self.words[0]);
        command.args(&self.words[1..]).stdin(Stdio::null()).kill_on_drop(true);
        let ran =
            tokio::time::timeout(COMMAND_WAIT, command.output()).await.ok().context("it did not finish in time")?;
        let ran = ran.context("it cannot be started; check its path, and that it is executable")?;
        ensure!(ran.status.success(), "it ended with {}; run it by hand to see why", ran.status);
        let text = crate::files::text_of(&ran.stdout)?.trim().to_owned();
        ensure!(!text.is_empty(), "it printed nothing");
        Ok(text)
    }
}
