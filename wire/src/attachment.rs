//! Measures images, documents and audio. Providers bill them by dimensions, pages or duration, so their base64 must
//! not be counted as text.

use std::io::Read;

use base64::alphabet::{STANDARD, URL_SAFE};
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use crate::json::{Json, Object};

/// How much of an image is decoded to find its size. A JPEG's size follows its metadata, which can hold a thumbnail.
const IMAGE_HEADER_BYTES: u64 = 256 * 1024;
/// The assumed size of a page, for a PDF whose page tree is compressed.
const BYTES_PER_PAGE: usize = 50_000;
/// How much of a string is checked for being base64. No real text runs this long without a space or punctuation.
const SAMPLE_BYTES: usize = 1024;
const AUDIO_BYTES_PER_SECOND: usize = 32_000;

#[derive(Debug, Clone, Copy)]
pub struct Attachment {
    pub media: Media,
    /// The size on the wire.
    pub bytes: u64,
}

#[derive(Debug, Clone, Copy)]
pub enum Media {
    /// An image. Its `size` is unknown for a link or a file id.
    Image {
        size: Option<(u64, u64)>,
        resolution: Resolution,
    },
    Document {
        pages: u64,
    },
    /// A document of plain text, which has no pages.
    Text {
        bytes: u64,
    },
    Audio {
        seconds: u64,
    },
}

/// How closely the request asks the model to look at an image.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resolution {
    Auto,
    Low,
    High,
    Original,
}

impl Media {
    /// The kind of media that a string encodes, bare or as a `data:` URL. `None` for a string that is not base64.
    pub(crate) fn of_base64(string: Json<'_>) -> Option<Self> {
        let start = string.bytes.get(1..SAMPLE_BYTES)?;
        let start =
            start.strip_prefix(b"data:").map_or(start, |url| url.splitn(2, |&it| it == b',').last().unwrap_or(url));
        let is_base64 = start.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+/-_\\".contains(byte));
        is_base64.then(|| match decode(string, 4).starts_with(b"%PDF") {
            true => document(string),
            false => Self::Image { size: image_size(string), resolution: Resolution::Auto },
        })
    }
}

/// Estimates a recording's duration from its size. Video is measured in the same way, for lack of a better rule.
fn sound(payload: Json<'_>) -> Media {
    Media::Audio { seconds: (payload.bytes.len() * 3 / 4).div_ceil(AUDIO_BYTES_PER_SECOND) as u64 }
}

fn document(payload: Json<'_>) -> Media {
    let content = decode(payload, u64::MAX);
    let is_letter = |letter: char| letter.is_whitespace() || !letter.is_control();
    let is_text = str::from_utf8(&content).is_ok_and(|text| !text.is_empty() && text.chars().all(is_letter));
    match is_text && !content.starts_with(b"%PDF") {
        true => Media::Text { bytes: content.len() as u64 },
        false => Media::Document { pages: pages(&content) },
    }
}

fn image_size(payload: Json<'_>) -> Option<(u64, u64)> {
    let size = imagesize::blob_size(&decode(payload, IMAGE_HEADER_BYTES)).ok()?;
    Some((size.width.clamp(1, 1 << 20) as u64, size.height.clamp(1, 1 << 20) as u64))
}

impl Attachment {
    pub(crate) fn read(kind: &str, block: Json<'_>, fields: &Object<'_>) -> Option<Self> {
        // Chat nests the payload under the name of the type, Messages under `source`, and Responses not at all.
        let holder = fields.get(kind).or(fields.get("source")).or(block);
        let inner = holder.object();
        let payload = ["url", "image_url", "data", "file_data"].into_iter().map(|name| inner.get(name));
        let payload = payload.fold(Json::default(), Json::or).or(holder);
        let media = match kind {
            "image_url" | "input_image" | "image" | "computer_screenshot" => {
                let resolution = match &*inner.get("detail").text() {
                    "low" => Resolution::Low,
                    "high" => Resolution::High,
                    "original" => Resolution::Original,
                    _ => Resolution::Auto,
                };
                Media::Image { size: image_size(payload), resolution }
            }
            "file" | "input_file" | "document" => document(payload),
            "input_audio" | "audio_url" | "video_url" => sound(payload),
            _ => return None,
        };
        Some(Self { media, bytes: block.bytes.len() as u64 })
    }

    /// Reads an attachment by its media type. `data` is missing for a link.
    pub(crate) fn of_type(media_type: &str, data: Json<'_>, block: Json<'_>) -> Self {
        let media = match media_type.split('/').next() {
            Some("image") => Media::Image { size: image_size(data), resolution: Resolution::Auto },
            Some("audio" | "video") => sound(data),
            Some("text") if data.is_present() => Media::Text { bytes: data.bytes.len() as u64 * 3 / 4 },
            _ => document(data),
        };
        Self { media, bytes: block.bytes.len() as u64 }
    }

    pub(crate) fn label(&self) -> String {
        match self.media {
            Media::Image { size: Some((width, height)), .. } => format!("{width}x{height} image"),
            Media::Image { size: None, .. } => "image".to_owned(),
            Media::Document { .. } | Media::Text { .. } => "document".to_owned(),
            Media::Audio { .. } => "recording".to_owned(),
        }
    }
}

/// Decodes up to `limit` bytes of bare base64 or a `data:` URL, in either alphabet. A link gives nothing.
fn decode(payload: Json<'_>, limit: u64) -> Vec<u8> {
    let text = payload.text();
    let encoded = text.strip_prefix("data:").and_then(|rest| rest.split_once(',')).map_or(&*text, |(_, data)| data);
    let config = GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let is_url_safe = memchr::memchr2(b'-', b'_', encoded.as_bytes()).is_some();
    let engine = GeneralPurpose::new(if is_url_safe { &URL_SAFE } else { &STANDARD }, config);
    let mut decoded = Vec::new();
    // An error is ignored, because the bytes before it are still useful.
    let _ = base64::read::DecoderReader::new(encoded.as_bytes(), &engine).take(limit).read_to_end(&mut decoded);
    decoded
}

fn pages(pdf: &[u8]) -> u64 {
    let is_page = |&at: &usize| {
        let rest = pdf[at + b"/Type".len()..].trim_ascii_start();
        rest.starts_with(b"/Page") && !rest.starts_with(b"/Pages")
    };
    match memchr::memmem::find_iter(pdf, b"/Type").filter(is_page).count() {
        0 => pdf.len().div_ceil(BYTES_PER_PAGE).max(1) as u64,
        pages => pages as u64,
    }
}
