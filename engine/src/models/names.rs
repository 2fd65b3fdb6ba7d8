//! Parses model names: the different spellings of one model, and which models belong to one family.

/// Major versions that differ by more than this are probably not versions at all, but sizes or dates.
const MAX_GENERATIONS: u32 = 4;
/// A size at the end of a name predicts the price better than the words before it.
const SIZES: [&str; 3] = ["pro", "mini", "nano"];

/// A parsed model name: `gpt-6.2-sol` has the words `gpt` and `sol`, and the version 6.2.
#[derive(Debug, PartialEq, Eq)]
struct ParsedName {
    words: Vec<String>,
    version: Vec<u32>,
}

/// Returns the name as given, followed by simpler forms without its provider, its variant and its date.
pub fn spellings(model: &str) -> Vec<String> {
    let name = model.trim().trim_start_matches("models/").to_ascii_lowercase();
    let suffixes = std::iter::successors(Some(name.as_str()), |name| Some(name.split_once('/')?.1)).take(4);
    let names = suffixes.flat_map(|name| [name, without_variant(name), without_date(without_variant(name))]);
    // OpenRouter writes claude-sonnet-4.5 for claude-sonnet-4-5, and Azure gpt-35 for gpt-3.5.
    let both = |name: &str| {
        [
            name.to_owned(),
            if name.starts_with("claude") { name.replace('.', "-") } else { name.replace("gpt-35", "gpt-3.5") },
        ]
    };
    let mut spellings: Vec<String> = names.flat_map(both).collect();
    spellings.dedup();
    spellings
}

fn without_variant(name: &str) -> &str {
    let plain = name.split(['[', '@']).next().unwrap_or(name);
    // OpenAI's fine-tuned models are `ft:BASE:OWNER:NAME:ID`.
    let owner = plain.match_indices(':').nth(1).filter(|_| plain.starts_with("ft:"));
    let plain = owner.map_or(plain, |(at, _)| &plain[..at]);
    [":nitro", ":floor", ":online", ":thinking", "-latest"].iter().fold(plain, |name, end| name.trim_end_matches(end))
}

/// Removes a date suffix such as -2024-08-06, -20250929 or -0613.
fn without_date(name: &str) -> &str {
    let is_date = |end: &str| {
        let is_digits = end.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
        is_digits && end.starts_with('-') && !end[1..5].contains('-')
    };
    let mut splits = [11, 9, 5].into_iter().filter_map(|length| name.split_at_checked(name.len().checked_sub(length)?));
    splits.find(|(_, end)| is_date(end)).map_or(name, |(name, _)| name)
}

impl ParsedName {
    /// Splits a model's name into its words and its version. Returns `None` for a name without a version, which could
    /// be an alias for any model.
    fn of(name: &str) -> Option<Self> {
        let mut parsed = Self { words: Vec::new(), version: Vec::new() };
        // Bedrock ends a name with a revision, as in `-v1:0`.
        let model =
            name.rsplit_once("-v").filter(|(_, revision)| revision.contains(':')).map_or(name, |(model, _)| model);
        for piece in without_date(without_variant(model)).split(['-', '.', '_']).filter(|&piece| piece != "preview") {
            // `o5` and `v4` end in a version, but `72b` and `4o` are words.
            let word = piece.trim_end_matches(|letter: char| letter.is_ascii_digit());
            parsed.words.extend((!word.is_empty()).then(|| word.to_owned()));
            parsed.version.extend(piece[word.len()..].parse::<u32>().ok());
        }
        (!parsed.words.is_empty() && !parsed.version.is_empty()).then_some(parsed)
    }

    /// Among the `names` that have these `words`, returns the newest that is not newer than this model. If all are
    /// newer and the words are this model's own, returns the oldest.
    fn nearest<'a>(&self, words: &[String], names: &[&'a str]) -> Option<&'a str> {
        let is_related =
            |other: &Self| other.words == words && other.version[0].abs_diff(self.version[0]) <= MAX_GENERATIONS;
        let versions = names.iter().filter_map(|&name| Some((Self::of(name).filter(is_related)?.version, name)));
        let mut family: Vec<(Vec<u32>, &str)> = versions.collect();
        family.sort_by_key(|(version, name)| (version.clone(), std::cmp::Reverse(name.len())));
        let no_newer = family.iter().rfind(|(version, _)| *version <= self.version);
        no_newer.or(family.first().filter(|_| words == self.words)).map(|(_, name)| *name)
    }
}

/// Finds the closest relative of `name` among `names`. In order, it tries another version of the same model, a model of
/// the same size, a model whose name is a prefix of this one (as with a deployment), and the wider family.
pub(super) fn nearest_relative<'a>(name: &str, names: &[&'a str]) -> Option<&'a str> {
    let parsed = ParsedName::of(name);
    let with_words = |words: &[String]| parsed.as_ref()?.nearest(words, names);
    let words = parsed.as_ref().map_or(&[][..], |it| &it.words);
    let of_same_size = || match words {
        [maker, _, .., size] if SIZES.contains(&size.as_str()) => with_words(&[maker.clone(), size.clone()]),
        _ => None,
    };
    let is_stem = |stem: &&str| name.strip_prefix(stem).is_some_and(|ending| ending.starts_with(['-', '_', ':']));
    let longest_stem = || names.iter().copied().filter(is_stem).max_by_key(|stem| stem.len());
    let of_wider_family = || (1..words.len()).rev().find_map(|count| with_words(&words[..count]));
    with_words(words).or_else(of_same_size).or_else(longest_stem).or_else(of_wider_family)
}
