//! The token cost of images, documents and audio, by the providers' published rules.

use pleat_strategies::Tokens;

use super::framing::{Family, OpenAiImages};
use crate::{Media, Resolution};

/// The size assumed for an image behind a link.
const USUAL_IMAGE: (u64, u64) = (1024, 1024);
/// Prose has about four bytes per token, and tables and code about three.
const TEXT_BYTES_PER_TOKEN: u64 = 3;

pub(super) fn tokens(media: Media, family: Family) -> Tokens {
    match (media, family) {
        (Media::Audio { seconds }, Family::Gemini) => seconds * 32,
        (Media::Audio { seconds }, _) => seconds * 10,
        (Media::Document { pages }, Family::Gemini) => pages * 560,
        (Media::Document { pages }, Family::Claude { .. }) => pages * 2250,
        (Media::Document { pages }, _) => pages * 1000,
        (Media::Text { bytes }, _) => bytes.div_ceil(TEXT_BYTES_PER_TOKEN),
        (Media::Image { size, resolution }, _) => image(size.unwrap_or(USUAL_IMAGE), resolution, family),
    }
}

fn image((width, height): (u64, u64), resolution: Resolution, family: Family) -> Tokens {
    let patches = |side: u64| width.div_ceil(side) * height.div_ceil(side);
    let rule = match family {
        Family::Gemini => return 1120,
        Family::Claude { dense } => return patches(28).min(if dense { 4784 } else { 1568 }),
        Family::OpenAi { images } => images,
        Family::OldOpenAi | Family::Other => OpenAiImages::Tiles(85, 170),
    };
    match rule {
        OpenAiImages::Patches(hundredths, version) => {
            let (longest_side, max_patches) = patch_limits(version, resolution);
            let scale = (longest_side as f64 / width.max(height) as f64).min(1.0);
            let along = |side: u64| ((side as f64 * scale).round().max(1.0) as u64).div_ceil(32);
            ((along(width) * along(height)).min(max_patches) * hundredths).div_ceil(100)
        }
        OpenAiImages::Tiles(base, _) if resolution == Resolution::Low => base,
        OpenAiImages::Tiles(base, tile) => {
            // The image is shrunk to fit 2048 pixels, and then until its short side is at most 768.
            let long = width.max(height) as f64;
            let short = width.min(height) as f64;
            let scale = (2048.0 / long).min(768.0 / short).min(1.0);
            let tiles = |side: f64| ((side * scale).round().max(1.0) as u64).div_ceil(512);
            base + tile * tiles(long) * tiles(short)
        }
    }
}

/// The longest side in pixels, and the most patches, to which a GPT of this version shrinks an image.
fn patch_limits(version: (u32, u32), resolution: Resolution) -> (u64, u64) {
    match resolution {
        _ if version < (5, 4) => (2048, 1536),
        Resolution::Low => (512, 256),
        Resolution::High => (2048, 2500),
        Resolution::Auto if version < (5, 5) => (2048, 2500),
        _ if version < (5, 6) => (6000, 10_000),
        // The image is not shrunk at all, and a larger one is refused.
        _ => (u64::MAX, 30_000),
    }
}
