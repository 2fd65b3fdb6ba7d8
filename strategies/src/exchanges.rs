//! Groups steps into exchanges. An exchange is the steps between two turns of the user.
//!
//! Strict chat templates reject a user turn right after a tool result, and Claude would read it as part of the tool
//! loop. While any step of an exchange is kept, the reply that closed it is therefore kept too, at least its start.
//! That reply is the exchange's bridge.

use crate::outline::Outline;
use crate::quote::Quote;
use crate::{At, Kind, Part, Role, Tokens};

/// A bridge that is much longer than this is cut to its opening lines.
const BRIDGE_TOKENS: Tokens = 120;

#[derive(Clone, Default)]
pub(crate) struct UserExchange<'a> {
    /// The closing step, if it follows tool results.
    pub bridge: Option<usize>,
    /// The opening lines of the bridge's long texts. `saving` is the tokens saved by cutting to them.
    pub openings: Vec<Quote<'a>>,
    pub saving: Tokens,
    pub kept_steps: usize,
    pub dropped_steps: usize,
}

/// Returns the exchanges, with every step counted as kept, and each step's exchange.
pub(crate) fn exchanges<'a>(outline: &Outline<'a>) -> (Vec<UserExchange<'a>>, Vec<usize>) {
    let mut exchanges = Vec::new();
    let mut by_step = Vec::new();
    for steps in outline.steps.split_inclusive(|step| step.keeps_user_turn()) {
        by_step.extend(std::iter::repeat_n(exchanges.len(), steps.len()));
        let mut exchange = UserExchange { kept_steps: steps.len(), ..UserExchange::default() };
        let last = by_step.len() - 1;
        if outline.is_closing(last) && steps.iter().any(|step| step.has_results) {
            exchange.bridge = Some(last);
            let is_long_reply = |(at, part): &(At, &Part)| {
                let is_own = outline.conversation.items[at.item].role == Role::Assistant;
                is_own && part.kind == Kind::Text && part.tokens > 2 * BRIDGE_TOKENS
            };
            for (at, part) in outline.conversation.parts(outline.steps[last].items.clone()).filter(is_long_reply) {
                let start = opening(Quote::whole(at, part), part.bytes_in(BRIDGE_TOKENS));
                exchange.saving += part.tokens - part.tokens_in(start.text.len());
                exchange.openings.push(start);
            }
        }
        exchanges.push(exchange);
    }
    (exchanges, by_step)
}

/// The opening of a reply: the paragraphs that fit in `bytes`, or else the lines that do, or else the first line. It
/// never leaves a code fence open.
fn opening(reply: Quote<'_>, bytes: usize) -> Quote<'_> {
    let reply = reply.trimmed();
    let reach = &reply.text[..reply.text.floor_char_boundary(bytes)];
    let reach = &reach[..reach.find("\n```").map_or(reach.len(), |fence| fence + 1)];
    let end = reach.rfind("\n\n").or(reach.rfind('\n')).or(reply.text.find('\n'));
    reply.slice(0..end.unwrap_or(reply.text.len())).trimmed()
}
