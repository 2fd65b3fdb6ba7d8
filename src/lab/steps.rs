//! Splits a saved conversation's history into its round-trips.

use std::ops::Range;
use std::sync::Arc;

use anyhow::ensure;
use pleat_strategies::{Role, Tokens};

use pleat_wire::Splice;
use pleat_wire::json::Json;
use pleat_wire::prompt::{Digest, Entry, Memo, Prompt, digest, link};
use pleat_wire::tokens::Counter;
use pleat_wire::transcript::{RecordedReply, Transcript};

/// The output cap for a request that sets none, which includes every transcript.
const USUAL_CAP: Tokens = 1024;

pub(super) struct TranscriptStep {
    /// The entries of the reply. The request consists of all entries before them.
    pub reply: Range<usize>,
    /// The file's record of the reply, which is empty if the file holds only a request.
    pub recorded: RecordedReply,
}

/// Parses a transcript into its whole history and its steps.
pub(super) fn split(
    transcript: &Transcript,
    memo: &Memo,
    model: &str,
) -> anyhow::Result<(Arc<Prompt>, Vec<TranscriptStep>)> {
    let Transcript { api, body, .. } = transcript;
    let mut scan = memo.scan(*api, body.clone())?;
    ensure!(!scan.options.server_holds_history(), "its history was stored at the provider, and is not in the file");
    if scan.options.cap.is_none() && api.profile().cap_is_top_level {
        let cap = Splice::set(Json::new(body), api.profile().cap_field, &USUAL_CAP.to_string());
        scan = memo.scan(*api, Splice::apply(body, vec![cap]))?;
    }
    let whole = memo.read(scan, &Counter::for_model(*api, model));
    let mut steps = transcript.replies.as_ref().map_or_else(|| of_request(&whole), |replies| recorded(&whole, replies));
    steps.retain(|step| step.reply.start > whole.lead);
    Ok((whole, steps))
}

fn is_reply(entry: &Entry) -> bool {
    entry.role == Role::Assistant
}

fn of_request(whole: &Prompt) -> Vec<TranscriptStep> {
    let mut steps = Vec::new();
    let mut start = 0;
    for run in whole.entries().chunk_by(|a, b| is_reply(a) == is_reply(b)) {
        if is_reply(&run[0]) {
            let length = if whole.api.profile().reply_is_one_item { 1 } else { run.len() };
            steps.push(TranscriptStep { reply: start..start + length, recorded: RecordedReply::default() });
        }
        start += run.len();
    }
    steps
}

fn recorded(whole: &Prompt, replies: &[RecordedReply]) -> Vec<TranscriptStep> {
    let first_entry = |reply: &RecordedReply| whole.entries().partition_point(|entry| entry.span().end <= reply.start);
    let step = |(index, reply): (usize, &RecordedReply)| {
        let start = first_entry(reply);
        let next = replies.get(index + 1).map_or(whole.entries().len(), first_entry);
        let length = whole.entries().iter().take(next).skip(start).take_while(|entry| is_reply(entry)).count();
        TranscriptStep { reply: start..start + length, recorded: reply.clone() }
    };
    replies.iter().enumerate().map(step).collect()
}

impl TranscriptStep {
    /// A key that identifies the round-trip in any file that holds a copy of it, such as a fork, a resumed session or a
    /// longer request.
    pub fn key(&self, whole: &Prompt) -> Digest {
        let reply = &whole.entries()[self.reply.clone()];
        let [api, id] = [whole.api.name(), &self.recorded.id].map(|text| digest(blake3::hash(text.as_bytes())));
        if self.recorded.id.is_empty() {
            let so_far = whole.entries()[..self.reply.end].last();
            link(api, so_far.map_or(0, |entry| entry.chain))
        } else {
            // The earlier history is not part of the key, because a resumed session may hold only the end of the old
            // one.
            link(id, reply.first().map_or(0, |entry| digest(blake3::hash(whole.json(entry).bytes))))
        }
    }
}
