//! `--record`: saves each conversation's latest request, which holds all the earlier ones, for `pleat compare`.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;

use crate::cache::Cache;
use crate::files::{create_private_folder, write_whole};
use crate::prompt::{Prompt, Settled};
use crate::wire::Api;

const MOST_CONVERSATIONS: u64 = 4096;

pub struct Recorder {
    folder: PathBuf,
    files: Cache<String, Arc<Mutex<Option<Written>>>>,
}

/// What a recording holds, so that the next request has to write only what it adds.
struct Written {
    head: blake3::Hash,
    settled: Settled,
    /// Where the settled items end in the file, and where the file does.
    settled_end: u64,
    length: u64,
}

impl Recorder {
    pub fn new(folder: &Path) -> anyhow::Result<Self> {
        create_private_folder(folder).with_context(|| {
            format!("invalid value '{}' for --record: use a folder that pleat can create", folder.display())
        })?;
        Ok(Self { folder: folder.to_owned(), files: Cache::new(MOST_CONVERSATIONS) })
    }

    pub fn save(&self, conversation: &str, request: &Prompt) {
        let path = self.folder.join(format!("{conversation}.json"));
        let slot = self.files.get_or_insert_with(conversation.to_owned(), Arc::default);
        crate::runtime::blocking(|| {
            let mut written = slot.lock();
            match write(&path, request, written.take()) {
                Ok(now_written) => *written = now_written,
                Err(error) => tracing::error!("the conversation is not recorded: {error:#}"),
            }
        });
    }
}

fn write(path: &Path, request: &Prompt, before: Option<Written>) -> anyhow::Result<Option<Written>> {
    let fields = request.object();
    let head = request.api.recording_head(&fields, &request.options.model);
    let head_hash = blake3::hash(&head);
    let history = fields.get(request.api.dialect().history_field());
    let is_intact =
        |before: &Written| before.head == head_hash && path.metadata().is_ok_and(|it| it.len() == before.length);
    let resumed =
        before.filter(is_intact).and_then(|before| Some((before.settled_end, request.end_of(before.settled)?)));
    let length = match resumed {
        Some((in_file, in_body)) => {
            let rest = [&request.body[in_body..history.span().end], Api::RECORDING_END].concat();
            replace_end(path, in_file, &rest).with_context(|| format!("cannot write {}", path.display()))?
        }
        None => {
            let whole =
                [&head[..], if history.is_present() { history.bytes } else { &b"[]"[..] }, Api::RECORDING_END].concat();
            write_whole(path, &whole)?;
            whole.len() as u64
        }
    };
    let written = request.settled().and_then(|settled| {
        let unsettled = history.span().end - request.end_of(settled)? + Api::RECORDING_END.len();
        Some(Written { head: head_hash, settled, settled_end: length.checked_sub(unsettled as u64)?, length })
    });
    Ok(written)
}

/// Returns the file's new length.
fn replace_end(path: &Path, start: u64, bytes: &[u8]) -> std::io::Result<u64> {
    let mut file = File::options().write(true).open(path)?;
    file.seek(SeekFrom::Start(start))?;
    file.write_all(bytes)?;
    let length = start + bytes.len() as u64;
    file.set_len(length)?;
    Ok(length)
}
