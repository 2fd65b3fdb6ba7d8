//! The record that a cut keeps of the recall results that it has filled.

use pleat_strategies::{At, Tokens};
use serde::{Deserialize, Serialize};

/// Marks the plan's edit of this result as one that adds text instead of removing it. It is stored with the cut.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fill {
    pub at: At,
    pub tokens: Tokens,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<ImageSlot>,
}

/// A blank image that came with a placeholder, and the recalled image that replaces it, if any.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageSlot {
    pub at: At,
    pub source: Option<At>,
}
