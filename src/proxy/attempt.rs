//! One call to an upstream: the client's, a retry, a summary or a ping. Only a [`Trip`](super::trip::Trip) makes one.

use std::time::{Duration, Instant};

use http::{HeaderMap, StatusCode};
use regex::Regex;

use crate::runtime::blocking_if;
use crate::spend::{Outcome, WorkTimes};
use pleat_engine::OutgoingBody;
use pleat_wire::{Api, Refusal, Reply, ReplyReader};

/// The prelude is the start of a reply, before any content. After this many bytes of it, the reply is relayed without
/// waiting to see whether it is a refusal.
const MAX_PRELUDE_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Attempt {
    pub outgoing: OutgoingBody,
    pub progress: Progress,
    /// The engine has already been told of this attempt's refusal.
    pub is_refusal_known: bool,
    sent_at: Option<Instant>,
    /// The model may be reasoning, and so billing output, before any of its reply arrives.
    may_reason_unseen: bool,
}

#[derive(Default)]
pub enum Progress {
    #[default]
    Unsent,
    /// The request has been sent. The provider may bill for it even if nobody waits for the reply.
    Sent,
    /// The upstream gave no answer, and the client gets this status.
    Unanswered(StatusCode),
    Answered(Box<Relay>),
}

/// A reply as it arrives.
pub struct Relay {
    pub headers: HeaderMap,
    pub reader: ReplyReader,
    pub first_content: Option<Instant>,
    pub end: Option<End>,
    source: reqwest::Response,
    idle_timeout: Duration,
    /// How long the model may have spent reasoning until `latest_chunk_at`.
    reasoning: Duration,
    latest_chunk_at: Instant,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    Clean,
    Broken,
    Silent,
}

impl Attempt {
    pub fn new(outgoing: OutgoingBody, api: Option<Api>) -> Self {
        let may_reason_unseen = api.is_none_or(|api| !api.profile().announces_reasoning);
        Self {
            outgoing,
            progress: Progress::Sent,
            is_refusal_known: false,
            sent_at: Some(Instant::now()),
            may_reason_unseen,
        }
    }

    pub fn times(&self) -> WorkTimes {
        let whole = self.sent_at.map(|at| at.elapsed()).unwrap_or_default();
        let reasoning = match &self.progress {
            Progress::Answered(relay) => relay.reasoning_so_far(),
            _ if self.may_reason_unseen => whole,
            _ => Duration::ZERO,
        };
        WorkTimes { whole, reasoning }
    }

    /// Takes the reply's status and headers, and prepares to read its body.
    pub fn answer(&mut self, mut source: reqwest::Response, reader: ReplyReader, idle_timeout: Duration) {
        let headers = std::mem::take(source.headers_mut());
        let (reasoning, latest_chunk_at) = (self.times().reasoning, Instant::now());
        let relay =
            Relay { headers, reader, first_content: None, end: None, source, idle_timeout, reasoning, latest_chunk_at };
        self.progress = Progress::Answered(Box::new(relay));
    }

    pub fn relay(&mut self) -> Option<&mut Relay> {
        if let Progress::Answered(relay) = &mut self.progress { Some(relay) } else { None }
    }

    /// The part of the reply that has arrived.
    pub fn reply(&self) -> Option<&Reply> {
        if let Progress::Answered(relay) = &self.progress { Some(&relay.reader.reply) } else { None }
    }

    /// Returns the refusal in the reply, if there is one. `overflow_pattern` is the operator's pattern for errors about
    /// a prompt that is too long.
    pub fn refusal(&self, overflow_pattern: Option<&Regex>) -> Option<Refusal> {
        let Progress::Answered(relay) = &self.progress else { return None };
        let may_be_caused_by_edit = !self.outgoing.is_untouched && relay.reader.finds_request_invalid();
        relay.reader.refusal(overflow_pattern).or(may_be_caused_by_edit.then_some(Refusal::Unknown))
    }

    pub fn status(&self) -> Option<StatusCode> {
        match &self.progress {
            Progress::Unsent | Progress::Sent => None,
            Progress::Unanswered(status) => Some(*status),
            Progress::Answered(relay) => Some(relay.reader.status),
        }
    }

    pub fn outcome(&self) -> Outcome {
        let relay = match &self.progress {
            Progress::Unsent | Progress::Sent => return Outcome::Abandoned,
            Progress::Unanswered(_) => return Outcome::Unreachable,
            Progress::Answered(relay) => relay,
        };
        let ReplyReader { status, reply, saw_last, is_no_reply, .. } = &relay.reader;
        // Some servers never send the closing event.
        let is_complete = *saw_last || (reply.finished && reply.usage.is_some());
        match relay.end {
            _ if reply.error.is_some() || !status.is_success() || *is_no_reply => Outcome::Error,
            _ if is_complete => Outcome::Completed,
            Some(_) => Outcome::Interrupted,
            None => Outcome::Abandoned,
        }
    }

    /// Takes the reply, complete or not, if the provider bills for it.
    pub fn take_billed_reply(&mut self) -> Option<Reply> {
        let reader = match &mut self.progress {
            Progress::Sent | Progress::Unanswered(StatusCode::GATEWAY_TIMEOUT) => return Some(Reply::default()),
            Progress::Unsent | Progress::Unanswered(_) => return None,
            Progress::Answered(relay) => &mut relay.reader,
        };
        let reply = &reader.reply;
        let is_success = reader.status.is_success() && !reader.is_no_reply;
        let is_taken = is_success && reply.error.is_none() && !reply.is_empty_overflow();
        (is_taken || reply.usage.is_some() || reply.output_bytes > 0).then(|| std::mem::take(&mut reader.reply))
    }
}

impl Relay {
    fn reasoning_so_far(&self) -> Duration {
        self.reasoning + if self.reader.may_be_reasoning() { self.latest_chunk_at.elapsed() } else { Duration::ZERO }
    }

    /// Reads until it is clear whether the reply is a refusal. Events without content are held back for at most `hold`.
    pub async fn open(&mut self, hold: Duration) {
        let deadline = tokio::time::Instant::now() + hold;
        while !self.is_over() && !self.reader.has_content && self.reader.ready_bytes() < MAX_PRELUDE_BYTES {
            let is_whole_or_nothing = self.reader.ready_bytes() == 0 && !self.reader.is_stream;
            if is_whole_or_nothing {
                self.pump().await;
            } else {
                let Ok(()) = tokio::time::timeout_at(deadline, self.pump()).await else { return };
            }
        }
    }

    /// Keeps reading after the client has left, in the hope of getting the usage. It stops if the model writes anything
    /// new.
    pub async fn read_on_for_usage(&mut self) {
        let has_usage = |reply: &Reply| reply.finished && reply.usage.is_some();
        while !self.is_over() && self.reader.reply.is_at_boundary && !has_usage(&self.reader.reply) {
            self.reader.take();
            self.pump().await;
        }
    }

    pub fn is_over(&self) -> bool {
        self.reader.saw_last || self.end.is_some()
    }

    /// Waits for one chunk. Nothing is lost if this is cancelled.
    pub async fn pump(&mut self) {
        let next = tokio::time::timeout(self.idle_timeout, self.source.chunk()).await;
        (self.reasoning, self.latest_chunk_at) = (self.reasoning_so_far(), Instant::now());
        match next {
            Ok(Ok(Some(chunk))) => self.reader.feed(chunk),
            Ok(Ok(None)) => self.close(End::Clean),
            Ok(Err(_)) => self.close(End::Broken),
            Err(_) => self.close(End::Silent),
        }
        if self.reader.has_content {
            self.first_content.get_or_insert_with(Instant::now);
        }
    }

    fn close(&mut self, end: End) {
        self.end = Some(end);
        blocking_if(self.reader.is_slow_to_close(), || self.reader.close(end == End::Clean));
    }
}
