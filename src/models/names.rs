//! The ways in which one model is spelled, and which models are of one family.

/// A name taken apart: `gpt-6.2-sol` has the words `gpt` and `sol`, and the version 6.2.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Lineage {
    pub words: Vec<String>,
    pub version: Vec<u32>,
}

/// The name as given and then ever plainer: without its provider, its variant and its date.
pub(super) fn spellings(model: &str) -> Vec<String> {
    let name = model.trim().trim_start_matches("models/").to_ascii_lowercase();
    let suffixes = std::iter::successors(Some(name.as_str()), |name| Some(name.split_once('/')?.1)).take(4);
    let names = suffixes.flat_map(|name| [name, without_variant(name), without_date(without_variant(name))]);
    // OpenRouter writes claude-sonnet-4.5 for claude-sonnet-4-5.
    let both = |name: &str| {
        [name.to_owned(), if name.starts_with("claude") { name.replace('.', "-") } else { name.to_owned() }]
    };
    let mut spellings: Vec<String> = names.flat_map(both).collect();
    spellings.dedup();
    spellings
}

fn without_variant(name: &str) -> &str {
    let plain = name.split(['[', '@']).next().unwrap_or(name);
    [":nitro", ":floor", ":online", ":thinking", "-latest"].iter().fold(plain, |name, end| name.trim_end_matches(end))
}

/// Takes off -2024-08-06, -20250929 or -0613.
fn without_date(name: &str) -> &str {
    let is_date = |end: &str| {
        let is_digits = end.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
        is_digits && end.starts_with('-') && !end[1..5].contains('-')
    };
    let mut splits = [11, 9, 5].into_iter().filter_map(|length| name.split_at_checked(name.len().checked_sub(length)?));
    splits.find(|(_, end)| is_date(end)).map_or(name, |(name, _)| name)
}

impl Lineage {
    /// `None` for a name without a version, which could be anybody's alias.
    pub fn of(name: &str) -> Option<Self> {
        let mut lineage = Self { words: Vec::new(), version: Vec::new() };
        for piece in without_date(without_variant(name)).split(['-', '.', '_']) {
            // `o5` and `v4` hold a version, while `72b` and `4o` are words.
            let word = piece.trim_end_matches(|letter: char| letter.is_ascii_digit());
            lineage.words.extend((!word.is_empty()).then(|| word.to_owned()));
            lineage.version.extend(piece[word.len()..].parse::<u32>().ok());
        }
        (!lineage.words.is_empty() && !lineage.version.is_empty()).then_some(lineage)
    }

    /// Of the names whose words are the most of this one's first, the newest that is no newer, or else the oldest.
    pub fn nearest<'a>(&self, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
        let lineages = names.filter_map(|name| Some((Self::of(name)?, name)));
        let mut family: Vec<(Self, &str)> =
            lineages.filter(|(other, _)| self.words.starts_with(&other.words)).collect();
        let most_words = family.iter().map(|(other, _)| other.words.len()).max()?;
        family.retain(|(other, _)| other.words.len() == most_words);
        family.sort_by_key(|(other, name)| (other.version.clone(), std::cmp::Reverse(name.len())));
        let no_newer = family.iter().rfind(|(other, _)| other.version <= self.version);
        no_newer.or(family.first()).map(|(_, name)| *name)
    }
}
