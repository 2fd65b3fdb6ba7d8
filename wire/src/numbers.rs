//! Formats numbers for people to read.

/// The number with its thousands set apart: 1,234,567.
pub fn grouped(number: u64) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", grouped(number / 1000), number % 1000) }
}

/// The number and its noun, which takes an `s` unless there is one: "1 cut", "1,200 round-trips".
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or_default();
    format!("{} {noun}{}", grouped(count), for_count(count, "", "s"))
}

/// The form of a word that agrees with `count`.
pub fn for_count<'a>(count: u64, singular: &'a str, plural: &'a str) -> &'a str {
    if count == 1 { singular } else { plural }
}
