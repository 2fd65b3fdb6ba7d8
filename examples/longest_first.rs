//! pleat with one more strategy, which shortens the longest old results first.
//!
//! Try it: `cargo run --example longest_first -- compare PATH --strategy longest-first --set tokens=50,200`

use pleat_proxy::Program;
use pleat_proxy::strategies::{Budget, Conversation, Draft, Failure, Plan, Strategy};

struct LongestFirst;

impl Strategy for LongestFirst {
    fn plan(&self, conversation: &Conversation<'_>, budget: Budget) -> Result<Plan, Failure> {
        let tokens = conversation.parameter("tokens")?.unwrap_or(100);
        let mut draft = Draft::new(conversation, budget);
        let mut parts: Vec<_> = draft.old_steps().flat_map(|step| draft.parts(step)).collect();
        parts.sort_by_key(|(_, part)| std::cmp::Reverse(part.tokens));
        for (at, _) in parts {
            if draft.is_over() && draft.is_output(at) {
                draft.shorten(at, tokens);
            }
        }
        draft.drop_oldest();
        Ok(draft.finish())
    }
}

fn main() -> std::process::ExitCode {
    Program::default().with_strategy("longest-first", LongestFirst).run()
}
