//! Reads all conversations in the user's files, and makes sure that each round-trip is counted once.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use rayon::prelude::*;
use serde::Serialize;

use super::sources::{self, SavedFile, Skipped};
use super::steps;
use pleat_wire::prompt::{Digest, Memo};
use pleat_wire::transcript::{Transcript, UNREAD_FORMAT};

/// The size of the memo for one file. It saves work because the requests in a log share most of their items.
const MEMO_BYTES: u64 = 128 << 20;
const FASTEST_ZSTD_LEVEL: i32 = 1;

#[derive(Default)]
pub struct Corpus {
    pub conversations: Vec<SavedConversation>,
    pub skipped: Vec<Skipped>,
    pub torn: Vec<Torn>,
    /// How many round-trips were copies of those in another conversation.
    pub repeated_steps: usize,
}

#[derive(Serialize)]
pub struct Torn {
    pub path: String,
    pub lines: Vec<usize>,
}

pub struct SavedConversation {
    pub name: String,
    pub path: PathBuf,
    /// The transcript, with its body compressed because users can have gigabytes of transcripts.
    packed: Transcript,
    pub(super) keys: Vec<Digest>,
    /// For each step, whether it counts in this conversation rather than in another that shares it.
    pub(super) owns: Vec<bool>,
    steps_with_usage: usize,
}

struct ReadFile {
    conversations: Vec<SavedConversation>,
    torn: Option<Torn>,
}

impl Corpus {
    pub fn read(paths: &[PathBuf]) -> anyhow::Result<Self> {
        let read = |found: Result<PathBuf, Skipped>| {
            let path = found?;
            read_file(&path).map_err(|error| Skipped::new(&path, &error))
        };
        let files: Vec<_> = sources::find(paths)?.into_par_iter().with_max_len(1).map(read).collect();
        let is_unasked_metadata = |path: &Path| sources::is_metadata(path) && !paths.iter().any(|named| named == path);
        let mut corpus = Self::default();
        for file in files {
            match file {
                Ok(file) => {
                    corpus.conversations.extend(file.conversations);
                    corpus.torn.extend(file.torn);
                }
                Err(skipped) if is_unasked_metadata(skipped.path.as_ref()) => {}
                Err(skipped) => corpus.skipped.push(skipped),
            }
        }
        corpus.count_each_step_once();
        corpus.prefix_duplicate_names();
        corpus.number_within_files();
        Ok(corpus)
    }

    /// Assigns each shared step to the conversation with the most recorded usage, and then to the longest.
    fn count_each_step_once(&mut self) {
        let mut by_claim: Vec<_> = self.conversations.iter_mut().collect();
        by_claim.sort_by_key(|conversation| Reverse((conversation.steps_with_usage, conversation.keys.len())));
        let mut taken: HashSet<Digest> = HashSet::new();
        for conversation in by_claim {
            conversation.owns = conversation.keys.iter().map(|key| !taken.contains(key)).collect();
            taken.extend(&conversation.keys);
            self.repeated_steps += conversation.owns.iter().filter(|owns| !**owns).count();
        }
        self.conversations.retain(|conversation| conversation.owns.contains(&true));
    }

    /// Prefixes the folder to conversations that have the same name. Some harnesses give every transcript the same file
    /// name, in a folder of its own.
    fn prefix_duplicate_names(&mut self) {
        let mut files: HashMap<String, HashSet<PathBuf>> = HashMap::new();
        for it in &self.conversations {
            files.entry(it.name.clone()).or_default().insert(it.path.clone());
        }
        for it in self.conversations.iter_mut().filter(|it| files[&it.name].len() > 1) {
            if let Some(folder) = it.path.parent().and_then(Path::file_name) {
                it.name = format!("{}/{}", folder.to_string_lossy(), it.name);
            }
        }
    }

    fn number_within_files(&mut self) {
        for of_one_file in self.conversations.chunk_by_mut(|a, b| a.path == b.path).filter(|all| all.len() > 1) {
            of_one_file.iter_mut().zip(1..).for_each(|(it, number)| it.name += &format!(" ({number})"));
        }
    }
}

impl SavedConversation {
    /// Builds a conversation from a transcript. Returns `None` if the model never replied.
    pub fn new(path: &Path, transcript: Transcript, memo: &Memo) -> anyhow::Result<Option<Self>> {
        let (whole, steps) = steps::split(&transcript, memo, "")?;
        let file_name = || path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let conversation = Self {
            name: sources::stem(path).unwrap_or_else(file_name),
            path: path.to_owned(),
            keys: steps.iter().map(|step| step.key(&whole)).collect(),
            owns: vec![true; steps.len()],
            steps_with_usage: steps.iter().filter(|step| step.recorded.usage.is_some()).count(),
            packed: Transcript {
                body: zstd::encode_all(&transcript.body[..], FASTEST_ZSTD_LEVEL)?.into(),
                ..transcript
            },
        };
        Ok((!steps.is_empty()).then_some(conversation))
    }

    pub fn has_usage(&self) -> bool {
        self.steps_with_usage > 0
    }

    pub fn steps(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn transcript(&self) -> anyhow::Result<Transcript> {
        Ok(Transcript { body: Bytes::from(zstd::decode_all(&self.packed.body[..])?), ..self.packed.clone() })
    }
}

fn read_file(path: &Path) -> anyhow::Result<ReadFile> {
    let SavedFile { transcripts, torn_lines } = sources::parse(crate::files::read_lossy_unnamed(path)?)?;
    let is_bookkeeping = transcripts.is_empty();
    let memo = Memo::new(if transcripts.len() > 1 { MEMO_BYTES } else { 0 });
    let mut conversations = Vec::new();
    let is_unanswered = transcripts.iter().any(Transcript::is_unanswered);
    let mut fault = anyhow::anyhow!(if is_unanswered { "it has no model reply to replay" } else { UNREAD_FORMAT });
    for transcript in transcripts {
        match SavedConversation::new(path, transcript, &memo) {
            Ok(conversation) => conversations.extend(conversation),
            Err(error) => fault = error,
        }
    }
    if conversations.is_empty() && !is_bookkeeping {
        return Err(fault);
    }
    let torn = (!torn_lines.is_empty()).then(|| Torn { path: path.display().to_string(), lines: torn_lines });
    Ok(ReadFile { conversations, torn })
}
