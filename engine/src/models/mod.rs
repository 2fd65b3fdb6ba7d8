//! Windows, prices and other facts about models. They come from the settings, the upstream's model list and the
//! catalogue, in that order of priority, and lessons can tighten the limits.

mod catalogue;
mod catalogue_row;
mod learned;
mod lessons;
pub mod litellm;
mod model;
mod names;
mod ratios;

pub use catalogue::Catalogue;
pub use learned::{Learned, Listed};
pub use lessons::{Lesson, LessonEvidence, LessonScope, Requester, Subject, WIRE_BYTES_PER_TOKEN};
pub use model::{Model, ModelFacts, ModelSettings, Observation, Pricing, Source};
pub use names::spellings;
pub use ratios::{is_plausible, ratio_of};

pub const PRICE_REMEDY: &str = "set `input` and `output` for it under [models] in pleat.toml (0 if you host it), or run \
                                `pleat models update` if it is new";
