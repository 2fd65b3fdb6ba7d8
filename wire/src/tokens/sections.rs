//! The sections of a prompt, such as the system prompt and tool results, and the token count of each.

use std::collections::HashMap;
use std::ops::{AddAssign, Index, IndexMut};

use pleat_strategies::{Kind, Role, Tokens};
use serde::{Deserialize, Serialize};
use strum::{EnumCount, VariantArray};

#[derive(Debug, Clone, Copy, PartialEq, Eq, EnumCount, VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Section {
    System,
    Tools,
    User,
    Assistant,
    ToolCalls,
    ToolResults,
    Reasoning,
    Attachments,
    /// The text of the last message, whatever its role.
    Newest,
    /// The markers that a provider adds around messages.
    Framing,
}

/// A token count for each section. It is serialised as an object with a field for each.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Sections([Tokens; Section::COUNT]);

/// [`Sections`] in half the memory, for the counts that are kept for every item.
#[derive(Clone, Copy, Default)]
pub(crate) struct PackedSections([u32; Section::COUNT]);

/// Narrows a count, saturating. No prompt that a model accepts comes near the limit.
pub(crate) fn narrow(number: u64) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

impl From<Sections> for PackedSections {
    fn from(sections: Sections) -> Self {
        Self(sections.0.map(narrow))
    }
}

impl From<PackedSections> for Sections {
    fn from(packed: PackedSections) -> Self {
        Self(packed.0.map(Tokens::from))
    }
}

impl Section {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The section's name for people to read.
    pub fn label(self) -> String {
        match self {
            Self::Newest => "newest message".to_owned(),
            Self::Framing => "framing markers".to_owned(),
            _ => self.name().replace('_', " "),
        }
    }

    pub(super) fn of(role: Role, kind: Kind, in_call: bool) -> Self {
        match role {
            _ if kind == Kind::Attachment => Self::Attachments,
            Role::System => Self::System,
            Role::Assistant if in_call => Self::ToolCalls,
            Role::Assistant => Self::Assistant,
            _ if in_call => Self::ToolResults,
            _ => Self::User,
        }
    }

    /// Whether the newest message's share of this section is shown as [`Section::Newest`].
    pub(super) fn is_conversation(self) -> bool {
        matches!(self, Self::User | Self::Assistant | Self::ToolCalls | Self::ToolResults)
    }
}

impl Sections {
    pub fn total(&self) -> Tokens {
        self.0.iter().sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Section, Tokens)> {
        Section::VARIANTS.iter().copied().zip(self.0)
    }

    /// Moves the tokens of the newest message, which these sections include, to [`Section::Newest`].
    pub fn set_newest_apart(&mut self, newest: &Self) {
        for (section, tokens) in newest.iter().filter(|(section, _)| section.is_conversation()) {
            self[section] -= tokens;
            self[Section::Newest] += tokens;
        }
    }

    /// The sections in the same proportions, but adding up to `total`.
    pub fn scaled_to(&self, total: Tokens) -> Self {
        let whole = self.total().max(1);
        let mut scaled =
            Self(self.0.map(|tokens| (u128::from(tokens) * u128::from(total) / u128::from(whole)) as Tokens));
        let largest = self.iter().max_by_key(|(_, tokens)| *tokens).map_or(Section::Framing, |(section, _)| section);
        scaled[largest] += total - scaled.total();
        scaled
    }
}

impl Index<Section> for Sections {
    type Output = Tokens;

    fn index(&self, section: Section) -> &Tokens {
        &self.0[section as usize]
    }
}

impl IndexMut<Section> for Sections {
    fn index_mut(&mut self, section: Section) -> &mut Tokens {
        &mut self.0[section as usize]
    }
}

impl AddAssign for Sections {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(ours, theirs)| *ours += theirs);
    }
}

impl Serialize for Sections {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(section, tokens)| (section.name(), tokens)))
    }
}

impl<'de> Deserialize<'de> for Sections {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let by_name = HashMap::<std::borrow::Cow<'de, str>, Tokens>::deserialize(deserializer)?;
        Ok(Self(std::array::from_fn(|index| by_name.get(Section::VARIANTS[index].name()).copied().unwrap_or(0))))
    }
}
