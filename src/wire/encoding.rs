//! Compressed bodies, in both directions.

use std::io::Read;

use http::{HeaderMap, header};

/// A longer request gets 413. A longer reply is relayed without being read.
pub const LARGEST_BODY: usize = 64 << 20;

pub fn encoding(headers: &HeaderMap) -> Option<&str> {
    let name = headers.get(header::CONTENT_ENCODING)?.to_str().unwrap_or("unknown").trim();
    (!name.is_empty() && !name.eq_ignore_ascii_case("identity")).then_some(name)
}

/// Stops one byte past [`LARGEST_BODY`].
pub fn decompress(encoding: &str, bytes: &[u8]) -> Option<Vec<u8>> {
    let reader: Box<dyn Read> = match encoding.to_ascii_lowercase().as_str() {
        "gzip" | "x-gzip" => Box::new(flate2::read::MultiGzDecoder::new(bytes)),
        "deflate" => Box::new(flate2::read::ZlibDecoder::new(bytes)),
        "zstd" => Box::new(zstd::Decoder::new(bytes).ok()?),
        _ => return None,
    };
    let mut decoded = Vec::new();
    reader.take(LARGEST_BODY as u64 + 1).read_to_end(&mut decoded).ok().map(|_| decoded)
}
