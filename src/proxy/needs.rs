//! Does for the engine what it cannot do itself: the store, strategies and summaries.

use std::sync::Arc;

use super::body::Received;
use super::call::{Call, label};
use super::{Proxy, summarizer};
use crate::engine::{Answer, Compaction, Context, Fallback, Need, Situation, SummaryNeed};
use crate::runtime::{now, short_id, survive};
use crate::spend::Bypass;
use crate::wire::Api;
use crate::wire::listing::Server;

/// Reads a request into the engine and finds its conversation, or says why it has to be forwarded as it came.
pub async fn open(
    proxy: &Arc<Proxy>,
    call: &Call,
    api: Api,
    received: &Received,
    is_preview: bool,
) -> Result<Box<Compaction>, Bypass> {
    let config = &call.settings.config;
    let body = received.decoded.clone().ok_or(Bypass::Encoding)?;
    let scan = survive(|| proxy.engine.memo.scan(api, body)).ok_or(Bypass::InternalError)??;
    let model = call.model(proxy, &scan.options.model).await;
    let is_own_summarizer = config.summary_upstream.as_ref().is_none_or(|other| other.address == call.upstream.address);
    let context = Context {
        client: call.client.name.clone(),
        session: call.session.clone().or_else(|| label(scan.options.session.as_ref()?)),
        fresh_id: short_id(),
        summarizes_in_turn: is_own_summarizer && model.server() == Server::LlamaCpp,
        caches_on_request: api.dialect().caches_on_request(&model.name, call.upstream.base.host()),
        model,
        betas: call.betas(),
        strategy: call.strategy.clone(),
        experiment: call.chose_strategy.then(|| call.strategy.name.clone()),
        trigger: call.trigger,
        thresholds: config.thresholds,
        prompt_limit: config.budget,
        conventions: config.conventions.clone(),
        is_preview,
        now: now(),
    };
    let mut compaction =
        survive(|| Box::new(Compaction::new(&proxy.engine, scan, context))).ok_or(Bypass::InternalError)?;
    meet_all(proxy, call, &mut compaction).await;
    Ok(compaction)
}

pub async fn meet_all(proxy: &Arc<Proxy>, call: &Call, compaction: &mut Compaction) {
    let mut answer = Answer::Nothing;
    while let Some(need) = survive(|| compaction.advance(answer)).flatten() {
        answer = meet(proxy, call, compaction.situation(), need).await.unwrap_or(Answer::Nothing);
    }
}

/// The store has counted and logged its own faults.
async fn meet(proxy: &Arc<Proxy>, call: &Call, situation: &Situation, need: Need) -> Option<Answer> {
    let store = proxy.ledger.store();
    Some(match need {
        Need::Lookup(lookup) => Answer::Stored(Box::new(store.find(&lookup).await.ok()?)),
        Need::Save(row) => Answer::Saved(store.save_cut(row, situation.context.now).await.ok()?),
        Need::Plan(job) => Answer::Plan(tokio::task::spawn_blocking(move || job.run()).await.ok()?),
        Need::Summary(SummaryNeed { pending, request, must_wait }) => {
            if let Some(request) = request {
                summarizer::start(proxy, call, situation, request, pending.clone());
            }
            if must_wait {
                let _ = tokio::time::timeout(summarizer::patience(call, situation), pending.finished()).await;
                pending.finish(Err(Fallback::SummaryLate));
            }
            Answer::Nothing
        }
    })
}
