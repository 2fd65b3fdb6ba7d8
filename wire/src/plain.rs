//! The embeddings and legacy completions APIs. They have no history to cut, and report their usage as Chat does.

use pleat_strategies::Tokens;

use crate::Options;
use crate::json::{Json, Object};

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum PlainApi {
    Embeddings,
    Completions,
}

impl PlainApi {
    pub fn read_options(self, request: &Object<'_>) -> Options {
        let options = Options::common(request, &["max_tokens"]);
        // Each prompt of a list gets its own choices. A list of numbers is one prompt, as tokens.
        let prompts =
            self.prompt(request).elements().iter().filter(|prompt| prompt.is_string() || prompt.is_array()).count();
        Options { more_choices: (options.more_choices + 1).saturating_mul(prompts.max(1) as u64) - 1, ..options }
    }

    pub fn prompt_tokens(self, request: &Object<'_>, count: impl Fn(&str) -> Tokens) -> Tokens {
        let tokens = |prompt: Json<'_>| match prompt.is_string() {
            true => count(&prompt.text()),
            false => prompt.elements().len().max(1) as Tokens,
        };
        let prompt = self.prompt(request);
        if prompt.is_array() { prompt.elements().into_iter().map(tokens).sum() } else { tokens(prompt) }
    }

    fn prompt<'a>(self, request: &Object<'a>) -> Json<'a> {
        request.get(if self == Self::Embeddings { "input" } else { "prompt" })
    }
}
