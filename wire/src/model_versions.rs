//! Reads a model's version from its name.

/// Reads 5.4 from `gpt-5.4-mini`. Any other name has version 0.
pub(crate) fn gpt_version(name: &str) -> (u32, u32) {
    let version = name.strip_prefix("gpt-").and_then(|rest| rest.split('-').next()).unwrap_or_default();
    let (major, minor) = version.split_once('.').unwrap_or((version, "0"));
    // Azure writes gpt-35-turbo.
    (major.parse().ok().filter(|&major| major != 35).unwrap_or(0), minor.parse().unwrap_or(0))
}

/// Reads 4.5 from `claude-sonnet-4-5-20250929`, `claude-4.5-sonnet` and the like.
pub fn claude_version(model: &str) -> Option<(u32, u32)> {
    let words = model.split_once("claude")?.1.split(['-', '.', '_', '@', ':', '[']);
    let mut numbers = words.filter(|word| word.len() <= 2).filter_map(|word| word.parse().ok());
    Some((numbers.next()?, numbers.next().unwrap_or(0)))
}
