//! Caches a model's answers on disk, one file each, so that no question is paid for twice.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

const VERSION: u32 = 1;

pub(super) struct Answers {
    folder: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct StoredAnswer {
    version: u32,
    /// The reply as the server sent it.
    reply: Box<RawValue>,
}

impl Answers {
    /// Opens the folder of answers. If it is not writable, this fails before any answer has been paid for.
    pub fn open(data_dir: &Path) -> anyhow::Result<Self> {
        let folder = data_dir.join("answers");
        let writable = crate::files::create_private_folder(&folder).and_then(|()| tempfile::tempfile_in(&folder));
        writable
            .map_err(|error| anyhow::anyhow!("cannot keep answers in {}: {error}; set --data-dir", folder.display()))?;
        Ok(Self { folder })
    }

    /// Reads a cached answer. A damaged file counts as missing.
    pub fn get(&self, key: blake3::Hash) -> Option<String> {
        let stored: StoredAnswer = serde_json::from_slice(&std::fs::read(self.path(key)).ok()?).ok()?;
        (stored.version == VERSION).then(|| stored.reply.get().to_owned())
    }

    pub fn put(&self, key: blake3::Hash, reply: &[u8]) -> anyhow::Result<()> {
        let stored = StoredAnswer { version: VERSION, reply: serde_json::from_slice(reply)? };
        crate::files::write_whole(&self.path(key), &serde_json::to_vec(&stored)?)
    }

    fn path(&self, key: blake3::Hash) -> PathBuf {
        self.folder.join(format!("{}.json", key.to_hex()))
    }
}
