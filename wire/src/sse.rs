//! Splits a stream of server-sent events, without changing a byte of it.

use std::borrow::Cow;

use bytes::{Bytes, BytesMut};

/// A longer event is passed on in pieces, unread.
pub const MAX_EVENT: usize = 16 << 20;

/// A piece of the stream: a whole event, or lines between events, such as comments.
pub struct Frame {
    pub bytes: Bytes,
    content: Content,
}

enum Content {
    Lines,
    Decoded(Vec<u8>),
    Unread,
}

/// Cuts a stream's bytes into frames.
pub trait FrameSplitter: Send + Sync {
    fn push(&mut self, chunk: &[u8]);

    fn next_frame(&mut self) -> Option<Frame>;

    /// Takes the bytes that are left when the stream ends.
    fn rest(&mut self) -> Frame;
}

#[derive(Default)]
pub struct Splitter {
    pending: BytesMut,
    /// How much of `pending` has been searched. `line_start` is where its last line starts.
    searched: usize,
    line_start: usize,
    in_event: bool,
    oversized: bool,
}

impl FrameSplitter for Splitter {
    fn push(&mut self, chunk: &[u8]) {
        self.pending.extend_from_slice(chunk);
    }

    fn next_frame(&mut self) -> Option<Frame> {
        while let Some(offset) = memchr::memchr2(b'\n', b'\r', &self.pending[self.searched..]) {
            let end = self.searched + offset;
            let next = match (self.pending[end], self.pending.get(end + 1)) {
                (b'\r', Some(b'\n')) => end + 2,
                // The line feed may be in the next chunk.
                (b'\r', None) => {
                    self.searched = end;
                    return None;
                }
                _ => end + 1,
            };
            let line = &self.pending[self.line_start..end];
            let is_blank = line.is_empty();
            self.in_event |= !is_blank && !line.starts_with(b":");
            self.searched = next;
            self.line_start = next;
            if is_blank || !self.in_event {
                let is_whole = !std::mem::take(&mut self.oversized);
                self.in_event = false;
                return Some(self.take(next, is_whole));
            }
        }
        self.searched = self.pending.len();
        if self.pending.len() <= MAX_EVENT {
            return None;
        }
        // One byte is kept back, so that this line's end is not mistaken for a blank line.
        self.oversized = true;
        self.in_event = true;
        Some(self.take(self.pending.len() - 1, false))
    }

    /// Takes the remaining bytes as an event, because some servers omit the last blank line.
    fn rest(&mut self) -> Frame {
        self.take(self.pending.len(), !self.oversized)
    }
}

impl Splitter {
    fn take(&mut self, length: usize, is_whole: bool) -> Frame {
        self.searched = 0;
        self.line_start = 0;
        Frame {
            bytes: self.pending.split_to(length).freeze(),
            content: if is_whole { Content::Lines } else { Content::Unread },
        }
    }
}

impl Frame {
    /// A frame that was decoded from another kind of stream.
    pub(crate) fn decoded(data: Option<Vec<u8>>, bytes: Bytes) -> Self {
        Self { bytes, content: data.map_or(Content::Unread, Content::Decoded) }
    }

    /// The event's data, if it has any.
    pub fn data(&self) -> Option<Cow<'_, [u8]>> {
        match &self.content {
            Content::Lines => self.data_lines(),
            Content::Decoded(data) => Some(data.into()),
            Content::Unread => None,
        }
    }

    fn data_lines(&self) -> Option<Cow<'_, [u8]>> {
        let bytes = self.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.bytes);
        let mut data: Option<Cow<'_, [u8]>> = None;
        for line in bytes.split(|&byte| byte == b'\n' || byte == b'\r') {
            // Older llama.cpp writes its errors in a field of their own.
            if let Some(error) = line.strip_prefix(b"error:") {
                return Some([b"{\"error\":", error, b"}"].concat().into());
            }
            match (line.strip_prefix(b"data:"), &mut data) {
                (Some(more), Some(data)) => data.to_mut().extend([b"\n", more].concat()),
                (Some(first), None) => data = Some(first.into()),
                (None, _) => {}
            }
        }
        data
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The data of each event, if the stream arrives in chunks of this size.
    fn events(stream: &str, chunk_size: usize) -> Vec<String> {
        let mut splitter = Splitter::default();
        let mut frames = Vec::new();
        for chunk in stream.as_bytes().chunks(chunk_size) {
            splitter.push(chunk);
            frames.extend(std::iter::from_fn(|| splitter.next_frame()));
        }
        frames.push(splitter.rest());
        let passed_on: Vec<u8> = frames.iter().flat_map(|frame| frame.bytes.to_vec()).collect();
        assert!(passed_on == stream.as_bytes(), "the stream has been changed");
        frames.iter().filter_map(Frame::data).map(|data| String::from_utf8_lossy(&data).trim().to_owned()).collect()
    }

    #[test]
    fn any_line_ending_and_any_chunking_give_the_same_events() {
        for ending in ["\n", "\r\n", "\r"] {
            let stream =
                "\u{feff}data: one\n\n: alive\nevent: x\ndata:two\ndata:lines\n\ndata: unclosed".replace('\n', ending);
            for chunk_size in 1..=stream.len() {
                assert_eq!(events(&stream, chunk_size), ["one", "two\nlines", "unclosed"], "{ending:?} {chunk_size}");
            }
        }
    }

    #[test]
    fn an_oversized_event_passes_unread_and_the_next_is_read() {
        let stream = format!("data: {}\n\ndata: next\n\n", "x".repeat(MAX_EVENT + (2 << 20)));
        assert_eq!(events(&stream, 1 << 20), ["next"]);
    }
}
