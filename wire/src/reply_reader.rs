//! Splits a reply's bytes into one document or a stream of events, and hands them to the API's dialect to read.

use bytes::Bytes;
use http::{HeaderMap, StatusCode, header};
use regex::Regex;

use crate::aws_events::{self, AwsSplitter};
use crate::encoding::{MAX_BODY, decompress, encoding};
use crate::json::Json;
use crate::lines::{self, LineSplitter};
use crate::sse::{Frame, FrameSplitter, Splitter};
use crate::{Api, Event, Refusal, Reply, socket};

pub const JSON_TYPE: &str = "application/json";
/// A document with one of these lists counts as a reply, even if it is otherwise empty.
const OUTPUT_LISTS: [&str; 4] = ["choices", "content", "output", "candidates"];

/// Reads a reply as it arrives, and says which bytes may be passed on to the client.
pub struct ReplyReader {
    pub status: StatusCode,
    pub reply: Reply,
    pub has_content: bool,
    /// Whether the last event has been read. The connection may stay open after it.
    pub saw_last: bool,
    /// Whether the headers announce a stream.
    pub is_stream: bool,
    /// Whether the status says success although the body is empty, a web page or something else that no model wrote.
    pub is_no_reply: bool,
    api: Api,
    encoding: Option<String>,
    hides_usage: bool,
    /// Whether any body is acceptable, because pleat cannot read this kind of call.
    takes_any_body: bool,
    has_list_of_output: bool,
    framing: BodyFormat,
    ready: Vec<Bytes>,
}

enum BodyFormat {
    /// Only white space has arrived, which some providers send to keep a slow call alive.
    Undecided,
    Events(Box<dyn FrameSplitter>),
    /// One JSON value, held back until it is complete. A stream that is compressed or is one list is copied here but
    /// not held back.
    Document {
        bytes: Vec<u8>,
        is_held: bool,
    },
    Unread,
}

impl ReplyReader {
    pub fn new(api: Api, status: StatusCode, headers: &HeaderMap, hides_usage: bool) -> Self {
        let splitter = splitter_for(headers);
        let is_stream = status.is_success() && (splitter.is_some() || has_type(headers, "text/event-stream"));
        let encoding = encoding(headers).map(str::to_owned);
        let framing = match encoding {
            None if status.is_success() => splitter.map_or(BodyFormat::Undecided, BodyFormat::Events),
            _ => BodyFormat::Document { bytes: Vec::new(), is_held: !is_stream },
        };
        Self {
            status,
            reply: Reply::default(),
            has_content: false,
            saw_last: false,
            is_stream,
            is_no_reply: false,
            takes_any_body: false,
            has_list_of_output: false,
            api,
            encoding,
            hides_usage,
            framing,
            ready: Vec::new(),
        }
    }

    /// A reader for a reply of any type, such as audio. Only JSON is held back and read.
    pub fn of_any_kind(status: StatusCode, headers: &HeaderMap) -> Self {
        let reader = Self { takes_any_body: true, ..Self::new(Api::Chat, status, headers, false) };
        if has_type(headers, JSON_TYPE) { reader } else { Self { framing: BodyFormat::Unread, ..reader } }
    }

    pub fn refusal(&self, overflow_pattern: Option<&Regex>) -> Option<Refusal> {
        Refusal::read(self.status.as_u16(), &self.reply, overflow_pattern)
    }

    pub fn finds_request_invalid(&self) -> bool {
        matches!(self.status, StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY)
    }

    /// Whether the model may be reasoning, which the provider bills without sending it.
    pub fn may_be_reasoning(&self) -> bool {
        if self.api.profile().announces_reasoning { self.reply.is_reasoning } else { self.reply.is_blank() }
    }

    pub fn ready_bytes(&self) -> usize {
        self.ready.iter().map(Bytes::len).sum()
    }

    /// Takes the bytes that can go to the client now.
    pub fn take(&mut self) -> Option<Bytes> {
        if self.ready.len() > 1 { Some(std::mem::take(&mut self.ready).concat().into()) } else { self.ready.pop() }
    }

    pub fn feed(&mut self, chunk: Bytes) {
        self.framing =
            match (std::mem::replace(&mut self.framing, BodyFormat::Unread), chunk.trim_ascii_start().first()) {
                (BodyFormat::Undecided, Some(b'{')) => BodyFormat::Document { bytes: Vec::new(), is_held: true },
                (BodyFormat::Undecided, Some(b'[')) => BodyFormat::Document { bytes: Vec::new(), is_held: false },
                (BodyFormat::Undecided, Some(_)) => BodyFormat::Events(Box::<Splitter>::default()),
                (framing, _) => framing,
            };
        match &mut self.framing {
            BodyFormat::Events(splitter) => {
                splitter.push(&chunk);
                let frames: Vec<Frame> = std::iter::from_fn(|| splitter.next_frame()).collect();
                frames.into_iter().for_each(|frame| self.pass(frame));
            }
            BodyFormat::Document { bytes, is_held } if bytes.len() + chunk.len() <= MAX_BODY => {
                bytes.extend_from_slice(&chunk);
                if !*is_held {
                    self.has_content = true;
                    self.ready.push(chunk);
                }
            }
            BodyFormat::Document { bytes, is_held } => {
                self.ready.extend(is_held.then(|| std::mem::take(bytes).into()).into_iter().chain([chunk]));
                self.framing = BodyFormat::Unread;
            }
            BodyFormat::Undecided | BodyFormat::Unread => self.ready.push(chunk),
        }
    }

    fn pass(&mut self, frame: Frame) {
        let event = self.read(&frame);
        let is_hidden = event == Event::UsageOnly && self.hides_usage;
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
            Event::Content => self.has_content = true,
            Event::Last => (self.saw_last, self.is_no_reply) = (true, self.lacks_reply()),
            Event::Prelude | Event::UsageOnly => {}
        }
        event
    }

    /// Whether [`ReplyReader::close`] has a large document to read.
    pub fn is_slow_to_close(&self) -> bool {
        matches!(&self.framing, BodyFormat::Document { bytes, .. } if bytes.len() > 1 << 20)
    }

    /// Ends the reply. `is_whole` says that the connection ended normally.
    pub fn close(&mut self, is_whole: bool) {
        let is_read = !self.takes_any_body && !matches!(self.framing, BodyFormat::Unread);
        match std::mem::replace(&mut self.framing, BodyFormat::Unread) {
            BodyFormat::Events(mut splitter) => self.pass(splitter.rest()),
            BodyFormat::Document { bytes, is_held } => {
                let decoded = self.encoding.as_deref().and_then(|name| decompress(name, &bytes));
                self.read_whole(decoded.as_ref().unwrap_or(&bytes), is_whole);
                self.ready.extend((is_held && !bytes.is_empty()).then(|| bytes.into()));
            }
            BodyFormat::Unread => self.saw_last |= is_whole,
            BodyFormat::Undecided => {}
        }
        self.is_no_reply = is_whole && is_read && self.lacks_reply();
    }

    /// Whether the reply claims success but has no content of the API so far.
    fn lacks_reply(&self) -> bool {
        let claims_success = self.status.is_success() && self.reply.error.is_none();
        claims_success && !self.has_list_of_output && !self.reply.has_substance()
    }

    fn read_whole(&mut self, bytes: &[u8], is_whole: bool) {
        let document = Json::new(bytes);
        if !self.status.is_success() {
            self.reply.error = Some(bytes.to_vec());
        } else if !document.is_object() && !document.is_array() {
            let mut splitter = Splitter::default();
            splitter.push(bytes);
            while let Some(frame) = splitter.next_frame() {
                self.read(&frame);
            }
        } else if is_whole {
            self.api.dialect().read_document(document, &mut self.reply);
            self.has_list_of_output =
                !self.reply.has_substance() && OUTPUT_LISTS.iter().any(|name| document.get(name).is_array());
            self.saw_last = true;
        }
    }
}

pub fn has_type(headers: &HeaderMap, wanted: &str) -> bool {
    let start = headers.get(header::CONTENT_TYPE).and_then(|value| value.as_bytes().get(..wanted.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(wanted.as_bytes()))
}

/// The splitter that the content type calls for. Server-sent events are detected from their bytes instead, because many
/// servers mislabel them.
fn splitter_for(headers: &HeaderMap) -> Option<Box<dyn FrameSplitter>> {
    if has_type(headers, aws_events::MEDIA_TYPE) {
        Some(Box::<AwsSplitter>::default())
    } else if has_type(headers, socket::MEDIA_TYPE) {
        Some(Box::new(LineSplitter::ending_with(socket::FRAME_END)))
    } else {
        has_type(headers, lines::MEDIA_TYPE).then(|| Box::<LineSplitter>::default() as Box<dyn FrameSplitter>)
    }
}
