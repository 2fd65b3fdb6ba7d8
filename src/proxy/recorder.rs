//! `--record`: saves each conversation's latest request, which holds all the earlier ones, for `pleat compare`.
//!
//! A recording is always replaced by a rename, so that neither a crash nor a reader ever sees half of one. Writing a
//! long history in full for each request would be slow. So the replaced file is kept under a hidden name as a spare;
//! the next request appends what the spare lacks, and the two files swap places again.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use tempfile::{NamedTempFile, TempPath};

use crate::config::Config;
use crate::files::create_private_folder;
use pleat_wire::Api;
use pleat_wire::cache::{self, Cache};
use pleat_wire::prompt::{Prompt, StablePrefix};

const MAX_CONVERSATIONS: u64 = 4096;
/// A recording of fewer bytes is quick to write in full, and has no spare.
const MIN_BYTES_WITH_SPARE: u64 = 512 << 10;
const SPARE_PREFIX: &str = ".pleat-spare-";

pub struct Recorder {
    folder: PathBuf,
    recordings: Cache<String, Arc<Mutex<Recording>>>,
}

#[derive(Default)]
struct Recording {
    current: Option<Contents>,
    spare: Option<(TempPath, Contents)>,
}

/// Describes a file's contents, so that a later request has to write only what it adds.
struct Contents {
    head: blake3::Hash,
    settled: StablePrefix,
    /// The offsets at which the settled items and the file end.
    settled_end: u64,
    length: u64,
}

impl Recorder {
    /// Returns `None` if the settings ask for no recordings.
    pub fn of(config: &Config) -> anyhow::Result<Option<Self>> {
        config.record.as_deref().map(|folder| Self::new(folder, &config.origins.name("record"))).transpose()
    }

    fn new(folder: &Path, setting: &str) -> anyhow::Result<Self> {
        create_private_folder(folder).with_context(|| {
            format!("invalid value '{}' for {setting}: use a folder that pleat can create", folder.display())
        })?;
        // Delete the spares that a killed process left behind. A running process that loses its spare just writes in
        // full.
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(SPARE_PREFIX) {
                let _ = std::fs::remove_file(entry.path());
            }
        }
        Ok(Self { folder: folder.to_owned(), recordings: cache::of_count(MAX_CONVERSATIONS) })
    }

    pub fn save(&self, conversation: &str, request: &Prompt) {
        let path = self.folder.join(format!("{conversation}.json"));
        let recording = self.recordings.get_with(conversation.to_owned(), Arc::default);
        if let Err(error) = crate::runtime::blocking(|| recording.lock().replace(&self.folder, &path, request)) {
            tracing::error!("the conversation is not recorded: cannot write {}: {error}", path.display());
        }
    }

    /// Deletes the spares.
    pub fn finish(&self) {
        self.recordings.iter().for_each(|(_, recording)| recording.lock().spare = None);
    }
}

impl Recording {
    fn replace(&mut self, folder: &Path, path: &Path, request: &Prompt) -> io::Result<()> {
        let hidden = || {
            let mut builder = tempfile::Builder::new();
            builder.prefix(SPARE_PREFIX);
            builder
        };
        let (next, held) = match self.spare.take().filter(|(spare, contents)| contents.are_in(spare)) {
            Some((spare, contents)) => (spare, Some(contents)),
            None => {
                create_private_folder(folder)?;
                (hidden().tempfile_in(folder)?.into_temp_path(), None)
            }
        };
        let written = write(&next, request, held)?;
        let worth_keeping = self.current.take().filter(|it| it.length >= MIN_BYTES_WITH_SPARE && it.are_in(path));
        let spare = worth_keeping.and_then(|contents| {
            let link: NamedTempFile<()> = hidden().make_in(folder, |name| std::fs::hard_link(path, name)).ok()?;
            Some((link.into_temp_path(), contents))
        });
        next.persist(path)?;
        *self = Self { current: written, spare };
        Ok(())
    }
}

impl Contents {
    /// Whether the file still has these contents. Another process may have written the same conversation since.
    fn are_in(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|file| file.len() == self.length)
    }
}

/// Updates the file at `path`, whose contents are `before`, to be a recording of `request`.
fn write(path: &Path, request: &Prompt, before: Option<Contents>) -> io::Result<Option<Contents>> {
    let fields = request.object();
    let head = request.api.recording_head(&fields, &request.options.model);
    let head_hash = blake3::hash(&head);
    let history = fields.get(request.api.profile().history_field);
    let shared = before.filter(|before| before.head == head_hash);
    let (start, rest) = match shared.and_then(|before| Some((before.settled_end, request.end_of(before.settled)?))) {
        Some((in_file, in_body)) => {
            (in_file, [&request.body[in_body..history.span().end], Api::RECORDING_END].concat())
        }
        None => (0, [&head[..], if history.is_present() { history.bytes } else { b"[]" }, Api::RECORDING_END].concat()),
    };
    let length = start + rest.len() as u64;
    let mut file = File::options().write(true).open(path)?;
    file.seek(SeekFrom::Start(start))?;
    file.write_all(&rest)?;
    file.set_len(length)?;
    Ok(request.settled().and_then(|settled| {
        let unsettled = history.span().end - request.end_of(settled)? + Api::RECORDING_END.len();
        Some(Contents { head: head_hash, settled, settled_end: length.checked_sub(unsettled as u64)?, length })
    }))
}
