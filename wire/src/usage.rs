//! The things that a provider bills for: tokens, the terms that change their price, and fees.

use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

use crate::json::{Json, Object};

/// Billed tokens. The four kinds are disjoint, whatever the API's own convention.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub input: Tokens,
    pub cache_read: Tokens,
    pub cache_write: Tokens,
    /// The part of `cache_write` that was bought for the longer lifetime.
    pub cache_write_long: Tokens,
    pub output: Tokens,
}

/// The conditions of a call that change the price of every token, as requested or as served.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub service: String,
    #[serde(skip_serializing_if = "is_default")]
    pub is_fast: bool,
    /// Whether the request or the reply says that the model runs in one region only.
    #[serde(skip_serializing_if = "is_default")]
    pub is_regional: bool,
    /// Whether the call's path or host names a region, which costs more for some models.
    #[serde(skip_serializing_if = "is_default")]
    pub has_regional_endpoint: bool,
}

/// The tokens of a [`Usage`] that are not text, and have prices of their own.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MediaTokens {
    pub audio_input: Tokens,
    pub audio_cache_read: Tokens,
    pub audio_output: Tokens,
    pub image_output: Tokens,
}

/// One line of a bill. Records hold these, so that they can be priced again.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Charge {
    pub usage: Usage,
    /// A model that ran in addition to, or instead of, the one that was requested.
    #[serde(skip_serializing_if = "is_default")]
    pub other_model: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub terms: Terms,
    #[serde(skip_serializing_if = "is_default")]
    pub media: MediaTokens,
    #[serde(skip_serializing_if = "is_default")]
    pub web_searches: u64,
    /// Whether a server-side tool ran whose fee the reply does not state.
    #[serde(skip_serializing_if = "is_default")]
    pub has_unpriced_tool: bool,
    /// Whether the provider counts the tokens but charges nothing, as for most refusals.
    #[serde(skip_serializing_if = "is_default")]
    pub is_waived: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub reported: Option<Reported>,
}

/// An amount that the provider reports, in dollars.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reported {
    Cost(f64),
    /// Only a gateway's own fee, where the user's key pays the provider for the tokens.
    Fee(f64),
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Usage {
    pub fn prompt(&self) -> Tokens {
        self.input + self.cache_read + self.cache_write
    }

    pub fn touches_cache(&self) -> bool {
        self.cache_read + self.cache_write > 0
    }

    /// Subtracts each kind of token, stopping at zero.
    pub(crate) fn less(self, other: Self) -> Self {
        self.zip(other, Tokens::saturating_sub)
    }

    fn zip(self, other: Self, join: fn(Tokens, Tokens) -> Tokens) -> Self {
        Self {
            input: join(self.input, other.input),
            cache_read: join(self.cache_read, other.cache_read),
            cache_write: join(self.cache_write, other.cache_write),
            cache_write_long: join(self.cache_write_long, other.cache_write_long),
            output: join(self.output, other.output),
        }
    }
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        *self = self.zip(other, Tokens::saturating_add);
    }
}

impl std::iter::Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| sum.zip(part, Tokens::saturating_add))
    }
}

impl MediaTokens {
    pub fn parts(&self) -> [Tokens; 4] {
        [self.audio_input, self.audio_cache_read, self.audio_output, self.image_output]
    }

    /// Caps each kind of media token at what the usage has.
    pub(crate) fn within(self, usage: &Usage) -> Self {
        let audio_output = self.audio_output.min(usage.output);
        Self {
            audio_input: self.audio_input.min(usage.input),
            audio_cache_read: self.audio_cache_read.min(usage.cache_read),
            audio_output,
            image_output: self.image_output.min(usage.output - audio_output),
        }
    }
}

impl Terms {
    /// The service tier of a call that was paid for in advance, and not by its tokens.
    pub(crate) const PROVISIONED: &str = "provisioned";

    /// Reads the terms from a request, a reply or a usage, which all name them alike. A term that is absent keeps its
    /// value.
    pub(crate) fn read(&mut self, fields: &Object<'_>) {
        let named = |name| Some(fields.get(name)).filter(|value| value.is_string()).map(Json::text);
        self.service = named("service_tier").map_or(std::mem::take(&mut self.service), |tier| crate::label(&tier));
        self.is_fast = named("speed").map_or(self.is_fast, |speed| speed == "fast");
        let is_region = |name: &str| !matches!(name, "" | "global" | "not_available");
        self.is_regional = named("inference_geo").map_or(self.is_regional, |name| is_region(&name));
    }
}
