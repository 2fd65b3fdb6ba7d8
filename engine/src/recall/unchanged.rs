//! Restores a file's text when a harness answers a repeated read with "unchanged". The harness assumes that the model
//! still has the first read, but a cut may have removed it.

use pleat_strategies::{Kind, Piece, Tokens};

use super::answer::RecallAnswer;
use super::sources::{RecallSource, RecallSources};
use super::{Fill, Filler};

const INTRODUCTION: &str = "\n[pleat: the earlier result is omitted above, so here it is again]\n";

/// Returns the earlier result of the same call, or `None` if the model is still sent all of it.
pub(super) fn answer(
    filler: &Filler<'_>,
    sources: &RecallSources<'_>,
    stub: &RecallSource<'_>,
    fills: &[Fill],
    allowance: Tokens,
) -> Option<RecallAnswer> {
    let is_stub = |source: &RecallSource<'_>| filler.conventions.says_unchanged(&source.part.text);
    let call = sources.call_of(stub).filter(|_| is_stub(stub))?;
    let repeats_call = |source: &&RecallSource<'_>| {
        let is_earlier_result = source.at < stub.at && source.part.kind == Kind::Result && !source.part.is_error;
        is_earlier_result && source.call != stub.call && sources.call_of(source).is_some_and(|it| are_alike(it, call))
    };
    let is_filled = |source: &RecallSource<'_>| fills.iter().any(|fill| fill.at == source.at);
    let mut earlier = sources.all.iter().rev().filter(repeats_call);
    let last_read = earlier.find(|source| !is_stub(source) || is_filled(source)).filter(|source| !is_stub(source))?;
    // A result can come in several blocks.
    let blocks: Vec<&RecallSource<'_>> =
        sources.all.iter().filter(|it| it.call == last_read.call).filter(repeats_call).collect();
    if blocks.iter().all(|block| sources.omitted(block).is_empty()) {
        return None;
    }
    let pieces = vec![Piece::quote(stub.at, 0..stub.part.text.len()), INTRODUCTION.into()];
    let mut answer = RecallAnswer { pieces, ..RecallAnswer::default() };
    for block in blocks {
        let text = &block.part.text;
        let given = block.start_of(0..text.len(), allowance.saturating_sub(answer.tokens));
        let end = given.end;
        answer.quote(block, given);
        if end < text.len() {
            let handle = if filler.has_tool {
                block.handle(end).in_marker()
            } else {
                "; a read of only those lines gives them".to_owned()
            };
            answer.say(format!("[pleat: {} lines omitted{handle}]", text[end..].lines().count()));
            break;
        }
    }
    Some(answer)
}

/// Whether two calls are the same, ignoring the order of their arguments and whitespace.
fn are_alike((tool, arguments): (&str, &str), (other_tool, other_arguments): (&str, &str)) -> bool {
    let parsed = |text: &str| serde_json::from_str::<serde_json::Value>(text).ok();
    let mean_the_same = || parsed(arguments).is_some_and(|value| Some(value) == parsed(other_arguments));
    tool == other_tool && (arguments == other_arguments || mean_the_same())
}
