//! Finds a conversation's text for its page, in memory or in a recording. No text is stored for the page's sake.

use std::sync::Arc;

use bytes::Bytes;
use minijinja::{Value, context};
use pleat_strategies::Plan;

use super::view::View;
use super::{PageSources, markup};
use crate::config::DEFAULT_CLIENT;
use crate::runtime::blocking;
use crate::spend::RoundTrip;
use pleat_engine::models::Model;
use pleat_engine::{Cut, RecordedConversation};
use pleat_wire::Api;
use pleat_wire::prompt::{Memo, Prompt};
use pleat_wire::tokens::Counter;

/// The conversation's text and cut, as of its `last` round-trip.
pub(super) async fn of(sources: &PageSources<'_>, view: &View<'_>, last: &RoundTrip) -> Value {
    if !sources.config.shows_text(last.client != DEFAULT_CLIENT) {
        return context! { is_hidden => true };
    }
    let trace = RecordedConversation {
        conversation: &last.conversation,
        client: &last.client,
        model_key: Model::key_of(&last.model, &last.upstream_address),
        strategy: &last.strategy,
    };
    let found = match blocking(|| trace.in_memory(sources.engine)) {
        None => recorded(sources, &trace, &last.model).await,
        in_memory => in_memory,
    };
    let Some((prompt, cut)) = found else { return context! { is_gone => true } };
    // Under `--trigger off`, a stored cut is followed but not applied.
    let was_edited = last.received != last.sections.total();
    let uncut = Plan::default();
    let plan = cut.as_ref().filter(|_| was_edited).map_or(&uncut, |cut| &cut.plan);
    let marked = blocking(|| {
        markup::mark_up(&prompt.conversation(), plan, last.received as f64 / prompt.tokens().max(1) as f64)
    });
    context! { received => last.received, sent => last.sections.total(), time => view.minute_text(last.at), ..Value::from_serialize(marked) }
}

async fn recorded(
    sources: &PageSources<'_>,
    trace: &RecordedConversation<'_>,
    model: &str,
) -> Option<(Arc<Prompt>, Option<Arc<Cut>>)> {
    let path = sources.config.record.as_ref()?.join(format!("{}.json", trace.conversation));
    let (body, api) = Api::unwrap_recording(&Bytes::from(std::fs::read(path).ok()?));
    let memo = Memo::new(0);
    let prompt = memo.read(memo.scan(api?, body).ok()?, &Counter::for_model(api?, model));
    for lookup in trace.lookups(&prompt) {
        let cuts = sources.store.find(&lookup).await.ok()?.cuts.into_iter().rev();
        if let Some(cut) = cuts.max_by_key(|cut| (cut.conversation == trace.conversation, cut.covers, cut.generation)) {
            return Some((prompt, Some(Arc::new(cut))));
        }
    }
    Some((prompt, None))
}
