//! The tokens that hosted models add around a prompt's content, called framing. The constants are fitted to billed
//! requests; see `docs/counting.md`.

use pleat_strategies::Tokens;

use crate::Api;
use crate::model_versions::{claude_version, gpt_version};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Family {
    /// GPT-4 and GPT-3.5, with the `cl100k_base` vocabulary.
    OldOpenAi,
    OpenAi {
        images: OpenAiImages,
    },
    /// `dense` is the vocabulary of Claude 4.7 and later.
    Claude {
        dense: bool,
    },
    Gemini,
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum OpenAiImages {
    /// A base price, and a price for each 512-pixel tile.
    Tiles(Tokens, Tokens),
    /// Hundredths of a token for each 32-pixel patch, and the model's version, which decides how images are shrunk.
    Patches(Tokens, (u32, u32)),
}

/// The tokens that a provider adds for each element of a request.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Framing {
    /// The opening of the reply.
    pub reply: Tokens,
    pub message: Tokens,
    pub system: Tokens,
    /// The system message that the provider creates for tools or a format when the request has none.
    pub implied_system: Tokens,
    /// The hidden text around the tools, by the request's tool choice.
    pub tools: Tokens,
    pub tools_single: Tokens,
    pub tools_required: Tokens,
    pub tools_named: Tokens,
    /// The tokens added for each tool. `joint` is subtracted, for a token that two neighbouring tools share.
    pub tool: Tokens,
    pub joint: Tokens,
    pub call: Tokens,
    pub argument: Tokens,
    pub parallel_calls: Tokens,
    pub result: Tokens,
    pub thinking: Tokens,
    pub format: Tokens,
    /// The separator between the system prompt and the tools.
    pub system_and_tools: Tokens,
    /// Whether a schema's titles and bounds are shown, as comments.
    pub annotates: bool,
    /// Whether reasoning from before the user's last message is left out of the prompt.
    pub forgets_reasoning: bool,
}

impl Framing {
    pub(super) fn with_tools(self, tools: Tokens) -> Self {
        Self { tools, tools_single: tools, tools_required: tools, tools_named: tools, ..self }
    }
}

pub(super) fn of(api: Api, model: &str) -> (Family, Framing) {
    let name = model.rsplit('/').next().unwrap_or(model).trim_start_matches("ft:").to_ascii_lowercase();
    let is = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let plain = Framing { reply: 3, message: 4, system: 4, call: 3, ..Framing::default() };
    if is_claude(&name) {
        claude(&name)
    } else if is(&["gpt-", "chatgpt", "o1", "o3", "o4", "codex"]) && !is(&["gpt-oss"]) {
        openai(api, &name, plain)
    } else {
        (if is(&["gemini"]) { Family::Gemini } else { Family::Other }, plain)
    }
}

fn openai(api: Api, name: &str, plain: Framing) -> (Family, Framing) {
    let is = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let reasons = !is(&["gpt-3", "gpt-4", "chatgpt"]);
    let version = gpt_version(name);
    let images = match name {
        _ if is(&["gpt-4o-mini"]) => OpenAiImages::Tiles(2833, 5667),
        _ if version >= (5, 4) => OpenAiImages::Patches(120, version),
        _ if name.contains("nano") => OpenAiImages::Patches(246, version),
        _ if name.contains("mini") => OpenAiImages::Patches(162, version),
        _ if version >= (5, 2) => OpenAiImages::Patches(120, version),
        _ if is(&["o"]) => OpenAiImages::Tiles(75, 150),
        _ if reasons => OpenAiImages::Tiles(70, 140),
        _ => OpenAiImages::Tiles(85, 170),
    };
    let is_old = name == "gpt-4" || is(&["gpt-3", "gpt-4-"]);
    let forgets_reasoning = is(&["o", "gpt-5"]) && version < (5, 6);
    let is_like_responses = api.profile().frames_tools_like_responses;
    let base = Framing {
        joint: 1,
        forgets_reasoning,
        annotates: is_like_responses,
        reply: if reasons { 2 } else { 3 },
        ..plain
    };
    let framing = match (is_like_responses, reasons) {
        (true, false) => Framing { call: 4, format: 5, ..base }.with_tools(10),
        (true, true) => Framing { call: 5, result: 5, format: 5, ..base }.with_tools(16),
        (false, false) => {
            Framing { implied_system: 4, call: 5, result: 2, parallel_calls: 12, format: 8, ..base }.with_tools(12)
        }
        (false, true) if is(&["o"]) => {
            Framing { call: 7, result: 5, parallel_calls: 8, format: 9, ..base }.with_tools(17)
        }
        (false, true) => Framing { call: 7, result: 5, parallel_calls: 8, format: 9, ..base }.with_tools(97),
    };
    (if is_old { Family::OldOpenAi } else { Family::OpenAi { images } }, framing)
}

fn claude(name: &str) -> (Family, Framing) {
    let version = claude_version(name).unwrap_or((5, 0));
    let base = Framing {
        reply: 4,
        message: 3,
        tool: 5,
        call: 22,
        argument: 15,
        parallel_calls: 19,
        result: 14,
        thinking: 29,
        system_and_tools: 3,
        format: 127,
        forgets_reasoning: version < (4, 5) || (version == (4, 5) && !name.contains("opus")),
        ..Framing::default()
    };
    let (tools, tools_single, tools_required, tools_named) = match version {
        (3, _) if name.contains("haiku") => (260, 260, 336, 336),
        _ if version < (4, 5) => (313, 313, 323, 323),
        (4, 5) | (4, 6) => (498, 285, 589, 598),
        (4, 7) => (675, 675, 804, 804),
        _ => (290, 290, 410, 410),
    };
    (Family::Claude { dense: version >= (4, 7) }, Framing { tools, tools_single, tools_required, tools_named, ..base })
}

fn is_claude(model: &str) -> bool {
    model.contains("claude")
}
