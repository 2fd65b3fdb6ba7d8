//! Windows, prices and other facts about models: from the config, the upstream's model list and the catalogue, in that
//! order, and the lessons that narrow them.

mod catalogue;
pub mod hub;
mod learned;
mod lessons;
pub mod litellm;
mod model;
mod ratios;

pub use catalogue::Catalogue;
pub use learned::{Learned, Listed};
pub use lessons::{Lesson, Reach, Sign, Subject, Viewpoint, WIRE_BYTES_PER_TOKEN};
pub use model::{Facts, Model, ModelSettings, Observation, Source};
pub use ratios::{is_plausible, ratio_of};
