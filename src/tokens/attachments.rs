//! What images, documents and sound cost, by the providers' published rules.

use pleat_strategies::Tokens;

use super::framing::{Family, OpenAiImages};
use crate::wire::Media;

/// Assumed for an image behind a link.
const USUAL_IMAGE: (u64, u64) = (1024, 1024);

pub(super) fn tokens(media: Media, family: Family) -> Tokens {
    match (media, family) {
        (Media::Audio { seconds }, Family::Gemini) => seconds * 32,
        (Media::Audio { seconds }, _) => seconds * 10,
        (Media::Document { pages }, Family::Gemini) => pages * 560,
        (Media::Document { pages }, Family::Claude { .. }) => pages * 2250,
        (Media::Document { pages }, _) => pages * 1000,
        (Media::Image { size, low_detail }, _) => image(size.unwrap_or(USUAL_IMAGE), low_detail, family),
    }
}

fn image((width, height): (u64, u64), low_detail: bool, family: Family) -> Tokens {
    let patches = |side: u64| width.div_ceil(side) * height.div_ceil(side);
    let rule = match family {
        Family::Gemini => return 1120,
        Family::Claude { dense } => return patches(28).min(if dense { 4784 } else { 1568 }),
        Family::OpenAi { images } => images,
        Family::OldOpenAi | Family::Other => OpenAiImages::Tiles(85, 170),
    };
    match rule {
        OpenAiImages::Patches(hundredths) => (patches(32).min(1536) * hundredths).div_ceil(100),
        OpenAiImages::Tiles(base, _) if low_detail => base,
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
