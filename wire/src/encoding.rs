//! Decompresses request and reply bodies.

use std::io::Read;

use http::{HeaderMap, header};

/// The largest body that pleat reads. A larger request gets status 413, and a larger reply is relayed unread.
pub const MAX_BODY: usize = 64 << 20;

pub fn encoding(headers: &HeaderMap) -> Option<&str> {
    let name = headers.get(header::CONTENT_ENCODING)?.to_str().unwrap_or("unknown").trim();
    (!name.is_empty() && !name.eq_ignore_ascii_case("identity")).then_some(name)
}

/// A reader of the decompressed bytes, which ends one byte past [`MAX_BODY`]. `None` if the encoding is unknown.
pub fn decoder<'a>(encoding: &str, bytes: &'a [u8]) -> Option<impl Read + use<'a>> {
    let reader: Box<dyn Read> = match encoding.to_ascii_lowercase().as_str() {
        "gzip" | "x-gzip" => Box::new(flate2::read::MultiGzDecoder::new(bytes)),
        "deflate" => Box::new(flate2::read::ZlibDecoder::new(bytes)),
        "zstd" => Box::new(zstd::Decoder::new(bytes).ok()?),
        _ => return None,
    };
    Some(reader.take(MAX_BODY as u64 + 1))
}

pub fn decompress(encoding: &str, bytes: &[u8]) -> Option<Vec<u8>> {
    let mut decoded = Vec::new();
    decoder(encoding, bytes)?.read_to_end(&mut decoded).ok().map(|_| decoded)
}
