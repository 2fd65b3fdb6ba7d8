//! Extracts terms, which are the things that an agent takes from its history: names that it uses and lines that it
//! quotes.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use crate::lines::{MIN_QUOTE, without_gutter};

const MIN_NAME: usize = 5;
const MAX_NAME: usize = 200;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Class {
    /// An identifier or a path, which cannot be guessed.
    Name,
    Line,
    /// A plain word. It is never needed itself, but indicates what a line is about.
    Word,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Term<'a> {
    pub text: &'a str,
    pub class: Class,
}

impl Term<'_> {
    pub fn key(self) -> u64 {
        FxBuildHasher.hash_one((self.class == Class::Line, self.text))
    }

    /// Whether the term looks like a file name without folders.
    pub fn is_file(self) -> bool {
        let extension = self.text.rsplit_once('.').map_or("", |(_, extension)| extension);
        let is_extension =
            (1..=4).contains(&extension.len()) && extension.bytes().all(|byte| byte.is_ascii_lowercase());
        self.class == Class::Name && is_extension && !self.text.contains('/')
    }
}

pub(super) fn each_term<'a>(line: &'a str, mut found: impl FnMut(Term<'a>)) {
    let quotable = without_gutter(line);
    if quotable.len() >= MIN_QUOTE {
        found(Term { text: quotable, class: Class::Line });
    }
    let mut word = |text: &'a str| {
        if (MIN_NAME..=MAX_NAME).contains(&text.len()) {
            found(Term { text, class: if is_name(text) { Class::Name } else { Class::Word } });
        }
    };
    let is_in_run = |letter: char| letter.is_ascii_alphanumeric() || matches!(letter, '_' | '.' | '/' | '-');
    for run in line.split(|letter| !is_in_run(letter)).filter(|run| run.len() >= MIN_NAME) {
        let run = run.trim_start_matches(|letter: char| !(letter.is_ascii_alphabetic() || letter == '_'));
        let run = run.trim_end_matches(['.', '/', '-']);
        word(run);
        // `src/parser.rs` also yields `parser.rs`, and `self.read_token` also yields `read_token`.
        // In texts this short, a loop over the bytes is quicker than a search.
        let last = run.bytes().rposition(|byte| byte == b'/').map_or(run, |slash| &run[slash + 1..]);
        if last.len() < run.len() {
            word(last);
        }
        if last.bytes().any(|byte| byte == b'.') {
            last.split(['.']).for_each(&mut word);
        }
    }
}

fn is_name(word: &str) -> bool {
    let is_camel = |pair: &[u8]| pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase();
    word.bytes().any(|byte| matches!(byte, b'_' | b'.' | b'/' | b'0'..=b'9'))
        || word.as_bytes().windows(2).any(is_camel)
}
