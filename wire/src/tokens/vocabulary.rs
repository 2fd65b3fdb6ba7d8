//! OpenAI's tokenizers, applied so that time and memory grow no faster than the text.

use std::sync::LazyLock;

use pleat_strategies::Tokens;
use tiktoken::{CoreBpe, encoding};

/// The limit text that is tokenised at once, because an unbroken run of characters takes 25 times its size in memory.
const MAX_STRETCH: usize = 16 * 1024;

pub(super) static O200K: LazyLock<Vocabulary> = LazyLock::new(|| Vocabulary(encoding::o200k_base()));
pub(super) static CL100K: LazyLock<Vocabulary> = LazyLock::new(|| Vocabulary(encoding::cl100k_base()));

pub(super) struct Vocabulary(CoreBpe);

impl Vocabulary {
    pub fn count(&self, text: &str) -> Tokens {
        stretches(text).map(|stretch| self.0.count(stretch) as Tokens).sum()
    }

    /// The rank of each of the text's tokens.
    pub fn ranks(&self, text: &str) -> impl Iterator<Item = u32> {
        stretches(text).flat_map(|stretch| self.0.encode(stretch))
    }

    /// Every token's rank and bytes, in order.
    pub fn tokens(&self) -> impl Iterator<Item = (u32, Vec<u8>)> {
        (0..self.0.vocab_size() as u32).map(|rank| (rank, self.0.decode(&[rank])))
    }
}

/// Splits text at word ends, which no token spans. A stretch without a word end can be miscounted by a token or two.
fn stretches(mut rest: &str) -> impl Iterator<Item = &str> {
    let ends_word = |[last, next]: &[u8; 2]| {
        last.is_ascii_alphabetic() && next.is_ascii() && !next.is_ascii_alphabetic() && *next != b'\''
    };
    std::iter::from_fn(move || {
        let limit = rest.floor_char_boundary(MAX_STRETCH);
        let last_word_end = || rest.as_bytes()[..limit].array_windows().rposition(ends_word).map(|last| last + 1);
        let end = if limit == rest.len() { limit } else { last_word_end().unwrap_or(limit) };
        let stretch;
        (stretch, rest) = rest.split_at(end);
        Some(stretch).filter(|stretch| !stretch.is_empty())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_has_the_same_tokens_in_stretches_as_whole() {
        let parts = ["it", "'s", "HTTP", "Server", "é", "中文", " ", "  ", "\n", "\r\n", "/", "_", ".", "12345", "😀"];
        let mut random = fastrand::Rng::with_seed(1);
        let text: String = (0..400_000).map(|_| parts[random.usize(..parts.len())]).collect();
        assert!(stretches(&text).count() > 50);
        for vocabulary in [&O200K, &CL100K] {
            assert!(vocabulary.ranks(&text).eq(vocabulary.0.encode(&text)));
            assert_eq!(vocabulary.count(&text), vocabulary.0.count(&text) as Tokens);
        }
    }

    #[test]
    fn an_unbroken_run_is_split_between_characters() {
        let text = "中".repeat(MAX_STRETCH);
        assert!(stretches(&text).all(|stretch| stretch.len() <= MAX_STRETCH));
        assert_eq!(stretches(&text).collect::<String>(), text);
    }
}
