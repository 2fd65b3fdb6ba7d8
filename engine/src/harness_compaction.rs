//! When each harness compacts its history by itself. pleat must cut before that point to have any effect, and savings
//! are measured against it. `e2e/test_savings.py` checks these figures against Claude Code and Codex.

use pleat_strategies::Tokens;

use pleat_wire::model_versions::claude_version;

/// The windows that Codex 0.177 assumes, by the prefix of a model's name. Other models get `USUAL_CODEX_WINDOW`.
const CODEX_WINDOWS: [(&str, Tokens); 3] =
    [("gpt-6.1-", 500_000), ("gpt-6.2-sol", 500_000), ("gpt-daybreak-red", 372_000)];
const USUAL_CODEX_WINDOW: Tokens = 272_000;
/// Gemini CLI compacts at half of its window.
const GEMINI_CLI_COMPACTS_AT: Tokens = 524_288;
/// These harnesses compact near the model's own window.
const OTHER_COMPACTING_HARNESSES: [&str; 5] = ["cline", "copilot", "opencode", "pi", "qwen-code"];

/// Claude Code assumes the small window for models up to version 4.6, unless it sends the beta flag for the large one.
pub const CLAUDE_CODE_SMALL_WINDOW: Tokens = 200_000;
const CLAUDE_CODE_LARGE_WINDOW: Tokens = 1_000_000;
/// Claude Code keeps this many tokens free for its summary and as a margin.
const CLAUDE_CODE_RESERVE: Tokens = 33_000;
/// The tokens of Claude Code's instructions for writing the summary.
const CLAUDE_CODE_INSTRUCTIONS: Tokens = 1400;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct HarnessCompaction {
    /// The prompt size that pleat must stay under, where that can be less than the model's window.
    pub limit: Option<Tokens>,
    /// The prompt size at which the harness compacts, unless it reaches the model's window first.
    pub at: Option<Tokens>,
    /// The tokens that the harness adds to a prompt to ask for the summary.
    pub instructions: Tokens,
    /// The harness leaves the newest step out of the summary and sends it whole afterwards.
    pub keeps_newest_step: bool,
}

impl HarnessCompaction {
    /// Returns `None` for a harness that is not known to compact. `configured` is the size at which its user has told
    /// it to.
    pub fn of(harness: &str, model: &str, betas: &str, configured: Option<Tokens>) -> Option<Self> {
        let at = |size| Self { limit: Some(size), at: Some(size), ..Self::default() };
        let usual = match harness {
            "codex" => {
                let model = model.rsplit('/').next().unwrap_or(model);
                let listed = CODEX_WINDOWS.iter().find(|(start, _)| model.starts_with(start));
                Some(at(of_codex(listed.map_or(USUAL_CODEX_WINDOW, |(_, window)| *window))))
            }
            "claude-code" => Some(Self::of_claude_code(model, betas)),
            "gemini-cli" => Some(at(GEMINI_CLI_COMPACTS_AT)),
            _ => OTHER_COMPACTING_HARNESSES.contains(&harness).then(Self::default),
        };
        configured.map(|size| Self { limit: Some(size), at: Some(size), ..usual.unwrap_or_default() }).or(usual)
    }

    fn of_claude_code(model: &str, betas: &str) -> Self {
        let early = of_claude_code(CLAUDE_CODE_SMALL_WINDOW);
        let (limit, at) = match claude_version(model).filter(|_| !betas.contains("context-1m")) {
            Some((4, 6)) => (Some(early), early),
            // Claude Code 2.1.358 waits until the provider refuses, but earlier releases compact sooner.
            Some(version) if version < (4, 6) => (Some(early), CLAUDE_CODE_SMALL_WINDOW),
            _ => (None, of_claude_code(CLAUDE_CODE_LARGE_WINDOW)),
        };
        Self { limit, at: Some(at), instructions: CLAUDE_CODE_INSTRUCTIONS, keeps_newest_step: true }
    }
}

/// The prompt size at which Codex compacts, given the window that it assumes for the model.
pub fn of_codex(window: Tokens) -> Tokens {
    window / 10 * 9
}

pub fn of_claude_code(window: Tokens) -> Tokens {
    window.saturating_sub(CLAUDE_CODE_RESERVE).max(window / 2)
}
