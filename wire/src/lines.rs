//! Splits a stream that has one JSON value on each line, without changing a byte of it.

use bytes::BytesMut;

use crate::sse::{Frame, FrameSplitter, MAX_EVENT};

pub const MEDIA_TYPE: &str = "application/x-ndjson";

pub struct LineSplitter {
    /// The byte that ends a line.
    end: u8,
    pending: BytesMut,
    searched: usize,
}

impl Default for LineSplitter {
    fn default() -> Self {
        Self::ending_with(b'\n')
    }
}

impl LineSplitter {
    pub fn ending_with(end: u8) -> Self {
        Self { end, pending: BytesMut::new(), searched: 0 }
    }

    fn take_line(&mut self, length: usize) -> Frame {
        let line = self.pending.split_to(length).freeze();
        let value = line.strip_suffix(&[self.end]).unwrap_or(&line).trim_ascii();
        Frame::decoded((!value.is_empty()).then(|| value.to_vec()), line)
    }
}

impl FrameSplitter for LineSplitter {
    fn push(&mut self, chunk: &[u8]) {
        self.pending.extend_from_slice(chunk);
    }

    /// A line that is too long is passed on in pieces, which are not parsed.
    fn next_frame(&mut self) -> Option<Frame> {
        let end = memchr::memchr(self.end, &self.pending[self.searched..]).map(|offset| self.searched + offset + 1);
        let end = end.or((self.pending.len() > MAX_EVENT).then_some(self.pending.len()));
        self.searched = if end.is_some() { 0 } else { self.pending.len() };
        Some(self.take_line(end?))
    }

    fn rest(&mut self) -> Frame {
        self.searched = 0;
        self.take_line(self.pending.len())
    }
}
