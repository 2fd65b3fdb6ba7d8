//! The APIs whose histories pleat can cut.

use serde::{Deserialize, Serialize};
use strum::EnumCount;

use crate::dialect::{chat, converse, gemini, messages, ollama, responses};
use crate::json::Json;
use crate::{Dialect, Profile, content};

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum, EnumCount, strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Api {
    Chat,
    Messages,
    Responses,
    Gemini,
    Ollama,
    Converse,
}

impl Api {
    /// All APIs in the order of their variants, so that an API can serve as an index.
    pub const ALL: [Self; Self::COUNT] =
        [Self::Chat, Self::Messages, Self::Responses, Self::Gemini, Self::Ollama, Self::Converse];
    /// A request can have the fields of several APIs, so those with the most distinctive fields are tried first.
    const IN_ORDER_OF_DETECTION: [Self; Self::COUNT] =
        [Self::Converse, Self::Ollama, Self::Messages, Self::Chat, Self::Gemini, Self::Responses];

    pub fn dialect(self) -> &'static dyn Dialect {
        match self {
            Self::Chat => &chat::Chat,
            Self::Messages => &messages::Messages,
            Self::Responses => &responses::Responses,
            Self::Gemini => &gemini::Gemini,
            Self::Ollama => &ollama::Ollama,
            Self::Converse => &converse::Converse,
        }
    }

    pub fn profile(self) -> &'static Profile {
        self.dialect().profile()
    }

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Whether an item names a role that pleat knows, or needs none in this API.
    pub fn has_role(self, item: Json<'_>) -> bool {
        !self.profile().every_item_has_a_role || content::known_role(&item.get("role").text()).is_some()
    }

    /// Detects the API of a saved request from its fields.
    pub fn detect(request: Json<'_>) -> Option<Self> {
        let fields = request.object();
        Self::IN_ORDER_OF_DETECTION.into_iter().find(|api| api.dialect().recognises(&fields))
    }
}
