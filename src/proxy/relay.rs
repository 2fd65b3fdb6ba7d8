//! Takes a reply as it arrives, reads it on the side, and says what may be passed on.

use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use super::body::{LARGEST_BODY, decompress, encoding};
use crate::runtime::blocking_if;
use crate::wire::json::Json;
use crate::wire::sse::{Frame, Splitter};
use crate::wire::{Api, Event, Refusal, Reply};

/// Past this much prelude, the reply is passed on without waiting to see whether it is a refusal.
const LONGEST_PRELUDE: usize = 4 << 20;

pub struct Relay {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub reply: Reply,
    pub first_content: Option<Instant>,
    pub end: Option<End>,
    /// The last event has been read, though the connection may stay open.
    pub saw_last: bool,
    api: Api,
    source: reqwest::Response,
    patience: Duration,
    hides_usage: bool,
    mode: Mode,
    ready: Vec<Bytes>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    Clean,
    Broken,
    Silent,
}

enum Mode {
    /// Only white space has come, which some providers send to keep a slow call alive.
    Undecided,
    Events(Splitter),
    /// One JSON value, held until it is whole. A compressed stream is copied here but not held.
    Document {
        bytes: Vec<u8>,
        is_held: bool,
    },
    Unread,
}

impl Relay {
    pub fn new(api: Api, mut source: reqwest::Response, patience: Duration, hides_usage: bool) -> Self {
        let (status, headers) = (source.status(), std::mem::take(source.headers_mut()));
        let mode = match encoding(&headers) {
            None if status.is_success() => Mode::Undecided,
            _ => Mode::Document { bytes: Vec::new(), is_held: !(status.is_success() && announces_events(&headers)) },
        };
        let (reply, first_content, end, ready) = Default::default();
        Self {
            status,
            headers,
            reply,
            first_content,
            end,
            saw_last: false,
            api,
            source,
            patience,
            hides_usage,
            mode,
            ready,
        }
    }

    /// Reads until the reply shows whether it is a refusal. What says nothing yet is held for no longer than `hold`.
    pub async fn open(&mut self, hold: Duration) {
        let deadline = tokio::time::Instant::now() + hold;
        while !self.is_over()
            && self.first_content.is_none()
            && self.ready.iter().map(Bytes::len).sum::<usize>() < LONGEST_PRELUDE
        {
            let is_whole_or_nothing =
                self.ready.is_empty() && !(self.status.is_success() && announces_events(&self.headers));
            if is_whole_or_nothing {
                self.pump().await;
            } else if tokio::time::timeout_at(deadline, self.pump()).await.is_err() {
                return;
            }
        }
    }

    pub fn is_over(&self) -> bool {
        self.saw_last || self.end.is_some()
    }

    pub fn refusal(&self, overflow_pattern: Option<&regex::Regex>) -> Option<Refusal> {
        Refusal::read(self.status.as_u16(), &self.reply, overflow_pattern)
    }

    /// What can go to the client now.
    pub fn take(&mut self) -> Option<Bytes> {
        if self.ready.len() > 1 { Some(std::mem::take(&mut self.ready).concat().into()) } else { self.ready.pop() }
    }

    /// Waits for one chunk. Nothing is lost if this is cancelled.
    pub async fn pump(&mut self) {
        match tokio::time::timeout(self.patience, self.source.chunk()).await {
            Ok(Ok(Some(chunk))) => self.feed(chunk),
            Ok(Ok(None)) => self.close(End::Clean),
            Ok(Err(_)) => self.close(End::Broken),
            Err(_) => self.close(End::Silent),
        }
    }

    fn feed(&mut self, chunk: Bytes) {
        self.mode = match (std::mem::replace(&mut self.mode, Mode::Unread), chunk.trim_ascii_start().first()) {
            (Mode::Undecided, Some(b'{' | b'[')) => Mode::Document { bytes: Vec::new(), is_held: true },
            (Mode::Undecided, Some(_)) => Mode::Events(Splitter::default()),
            (mode, _) => mode,
        };
        match &mut self.mode {
            Mode::Events(splitter) => {
                splitter.push(&chunk);
                let frames: Vec<Frame> = std::iter::from_fn(|| splitter.next_frame()).collect();
                frames.into_iter().for_each(|frame| self.pass(frame));
            }
            Mode::Document { bytes, is_held } if bytes.len() + chunk.len() <= LARGEST_BODY => {
                bytes.extend_from_slice(&chunk);
                if !*is_held {
                    self.first_content.get_or_insert_with(Instant::now);
                    self.ready.push(chunk);
                }
            }
            Mode::Document { bytes, is_held } => {
                self.ready.extend(is_held.then(|| std::mem::take(bytes).into()).into_iter().chain([chunk]));
                self.mode = Mode::Unread;
            }
            Mode::Undecided | Mode::Unread => self.ready.push(chunk),
        }
    }

    fn pass(&mut self, frame: Frame) {
        let is_hidden = self.read(&frame) == Event::UsageOnly && self.hides_usage;
        if !is_hidden && !frame.bytes.is_empty() {
            self.ready.push(frame.bytes);
        }
    }

    fn read(&mut self, frame: &Frame) -> Event {
        let event = frame
            .data()
            .map_or(Event::Prelude, |data| self.api.dialect().read_event(Json::new(&data), &mut self.reply));
        match event {
            Event::Content if self.reply.is_empty_overflow() => {}
            Event::Content => drop(self.first_content.get_or_insert_with(Instant::now)),
            Event::Last => self.saw_last = true,
            Event::Prelude | Event::UsageOnly => {}
        }
        event
    }

    fn close(&mut self, end: End) {
        self.end = Some(end);
        match std::mem::replace(&mut self.mode, Mode::Unread) {
            Mode::Events(mut splitter) => self.pass(splitter.rest()),
            Mode::Document { bytes, is_held } => {
                blocking_if(bytes.len() > 1 << 20, || {
                    let decoded = encoding(&self.headers).and_then(|name| decompress(name, &bytes));
                    self.read_whole(decoded.as_ref().unwrap_or(&bytes), end);
                });
                self.ready.extend((is_held && !bytes.is_empty()).then(|| bytes.into()));
            }
            Mode::Unread => self.saw_last |= end == End::Clean,
            Mode::Undecided => {}
        }
    }

    fn read_whole(&mut self, bytes: &[u8], end: End) {
        let document = Json::new(bytes);
        if !self.status.is_success() {
            self.reply.error = Some(bytes.to_vec());
        } else if !document.is_object() && !document.is_array() {
            let mut splitter = Splitter::default();
            splitter.push(bytes);
            while let Some(frame) = splitter.next_frame() {
                self.read(&frame);
            }
        } else if end == End::Clean {
            self.api.dialect().read_document(document, &mut self.reply);
            self.saw_last = true;
        }
    }
}

fn announces_events(headers: &HeaderMap) -> bool {
    super::access::text(headers, "content-type").to_ascii_lowercase().starts_with("text/event-stream")
}
