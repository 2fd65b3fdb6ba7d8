//! Splits Bedrock's binary event stream, without changing a byte of it.

use aws_smithy_eventstream::frame::read_message_from;
use aws_smithy_eventstream::smithy::parse_response_headers;
use base64::Engine;
use bytes::{Bytes, BytesMut};

use crate::json::Json;
use crate::splice::quoted;
use crate::sse::{Frame, FrameSplitter, MAX_EVENT};

pub const MEDIA_TYPE: &str = "application/vnd.amazon.eventstream";
/// The size of an empty frame, which has two lengths and two checksums.
const MIN_FRAME: usize = 16;

#[derive(Default)]
pub struct AwsSplitter {
    pending: BytesMut,
    /// Whether a frame's length was invalid, so that the rest of the stream is passed on unread.
    is_lost: bool,
}

impl FrameSplitter for AwsSplitter {
    fn push(&mut self, chunk: &[u8]) {
        self.pending.extend_from_slice(chunk);
    }

    fn next_frame(&mut self) -> Option<Frame> {
        if self.is_lost {
            return (!self.pending.is_empty()).then(|| self.rest());
        }
        let length = u32::from_be_bytes(*self.pending.first_chunk()?) as usize;
        if !(MIN_FRAME..=MAX_EVENT).contains(&length) {
            self.is_lost = true;
            return Some(self.rest());
        }
        let bytes = (self.pending.len() >= length).then(|| self.pending.split_to(length).freeze())?;
        Some(Frame::decoded(event_in(bytes.clone()), bytes))
    }

    fn rest(&mut self) -> Frame {
        Frame::decoded(None, self.pending.split().freeze())
    }
}

/// Extracts a frame's event as JSON: the model's own event, a Converse event keyed by its name, or an exception in the
/// shape of an error event.
fn event_in(frame: Bytes) -> Option<Vec<u8>> {
    let message = read_message_from(frame).ok()?;
    let headers = parse_response_headers(&message).ok()?;
    let payload = Json::new(message.payload());
    match (headers.message_type.as_str(), headers.smithy_type.as_str()) {
        ("event", "chunk") => base64::prelude::BASE64_STANDARD.decode(payload.get("bytes").text().as_bytes()).ok(),
        ("event", name) => Some([b"{", quoted(name).as_bytes(), b":", payload.bytes, b"}"].concat()),
        (_, name) => {
            let error = serde_json::json!({"type": name, "message": payload.get("message").text()});
            Some(serde_json::json!({"type": "error", "error": error}).to_string().into_bytes())
        }
    }
}
