//! The way of a request to a model: read, recognise, view, decide, render, relay and record.

use std::sync::Arc;
use std::time::Duration;

use http::Response;
use hyper::body::Incoming;
use pleat_strategies::Tokens;

use super::body::{self, Body, Received};
use super::call::{Call, label};
use super::error::Rejection;
use super::relay::End;
use super::trip::Trip;
use super::{Proxy, summarizer};
use crate::engine::{Compaction, Context, Extras, Outgoing};
use crate::runtime::{now, survive};
use crate::spend::{Denial, Reservation, RoundTrip};
use crate::wire::listing::Server;
use crate::wire::{Api, Refusal, Usage};

/// Each halves the guess at a window at least, which is enough to get from the largest to the smallest.
const MOST_RETRIES: usize = 8;
/// How long the opening events of a stream are held back, in case an overflow follows them.
const PRELUDE_HOLD: Duration = Duration::from_secs(2);
/// A smaller body cannot overflow any window, so nothing of its reply is held.
const SMALLEST_OVERFLOW_BYTES: usize = 2048;
/// What is reserved for a reply that has no known limit.
const LONG_REPLY: Tokens = 32_768;

pub async fn run(
    proxy: &Arc<Proxy>,
    mut call: Call,
    api: Api,
    incoming: Incoming,
) -> Result<Response<Body>, Rejection> {
    let received = body::read(proxy, &call.headers, incoming).await?;
    call.ask_for_plain_replies();
    let opened = open(proxy, &call, api, &received, false).await;

    let mut trip = Trip::begin(proxy, &call, api);
    trip.outgoing = Outgoing::untouched(received.wire.clone());
    trip.received = Some(received);
    match opened {
        Ok(compaction) => {
            trip.record.model.clone_from(&compaction.context.model.name);
            trip.record.conversation.clone_from(&compaction.conversation);
            trip.record.session.clone_from(&compaction.context.session);
            if let Some(recorder) = &proxy.recorder {
                recorder.save(&compaction.conversation, &compaction.received);
            }
            trip.compaction = Some(compaction);
        }
        Err(reason) => trip.record.bypass = Some(reason.to_owned()),
    }
    if call.client.has_limits() {
        match reserve(proxy, &call, &trip.record, trip.compaction.as_ref()).await {
            Ok(hold) => trip.hold = Some(hold),
            Err(denial) => {
                trip.cancel();
                return Err(denial.into());
            }
        }
    }
    if let Some(compaction) = &mut trip.compaction {
        trip.outgoing = prepare(proxy, &call, compaction).await;
    }
    loop {
        let hold = if trip.outgoing.len() < SMALLEST_OVERFLOW_BYTES { Duration::ZERO } else { PRELUDE_HOLD };
        trip.send(&call, hold).await?;
        if trip.record.recovered.len() == MOST_RETRIES || !recover(proxy, &call, &mut trip).await {
            break;
        }
    }
    match trip
        .relay
        .as_ref()
        .filter(|relay| relay.first_content.is_none() && !relay.saw_last)
        .and_then(|relay| relay.end)
    {
        Some(End::Silent) => Err(call.silence(proxy.config.idle_timeout)),
        Some(End::Broken) => Err(call.no_answer("its reply broke off")),
        _ => Ok(trip.into_response()),
    }
}

/// Reads a request into the engine, or says why it has to be forwarded as it came.
pub async fn open(
    proxy: &Proxy,
    call: &Call,
    api: Api,
    received: &Received,
    is_preview: bool,
) -> Result<Compaction, &'static str> {
    let scan = proxy.engine.memo.scan(api, received.decoded.clone().ok_or("encoding")?).map_err(<&str>::from)?;
    let model = proxy.models.get(&call.upstream, &scan.options.model, &call.headers).await;
    let is_own_summarizer =
        proxy.config.summary_upstream.as_ref().is_none_or(|other| other.address == call.upstream.address);
    let context = Context {
        client: call.client.name.clone(),
        session: call.session.clone().or_else(|| label(scan.options.session.as_ref()?)),
        summarizes_in_turn: is_own_summarizer && model.server() == Server::LlamaCpp,
        model,
        betas: call.betas(),
        host: call.upstream.base.host().to_owned(),
        strategy: call.strategy.clone(),
        experiment: call.chose_strategy.then(|| call.strategy.name.clone()),
        trigger: call.trigger,
        thresholds: proxy.config.thresholds,
        budget: proxy.config.budget,
        conventions: proxy.config.conventions.clone(),
        is_preview,
        now: now(),
    };
    survive(|| proxy.engine.open(scan, context)).ok_or("internal_error")
}

/// Reserves the most that the request could cost.
async fn reserve(
    proxy: &Proxy,
    call: &Call,
    record: &RoundTrip,
    compaction: Option<&Compaction>,
) -> Result<Reservation, Denial> {
    let compaction = compaction.ok_or(Denial::Unmetered)?;
    let (facts, options) = (&compaction.facts, &compaction.received.options);
    let prompt = compaction.size().min(facts.window().unwrap_or(Tokens::MAX));
    let prices = facts.prices("", prompt).ok_or_else(|| Denial::UnpricedModel(record.model.clone()))?;
    let output = options.cap.as_ref().map(|cap| cap.tokens).or(facts.max_output.map(|(tokens, _)| tokens));
    let reply = Usage { output: output.unwrap_or(LONG_REPLY), ..Usage::default() };
    let dearest =
        prices.cost(&Usage { input: prompt, ..reply }).max(prices.cost(&Usage { cache_write: prompt, ..reply }));
    proxy.limits.reserve(&call.client, record, dearest).await
}

/// Makes a cut if one is due, with its summary if the strategy wants one, and renders the body.
async fn prepare(proxy: &Arc<Proxy>, call: &Call, compaction: &mut Compaction) -> Outgoing {
    while let Some(need) = survive(|| compaction.decide()).flatten() {
        if let Some(request) = need.request {
            summarizer::start(proxy, call, compaction, request, need.order.clone());
        }
        if !need.must_wait {
            break;
        }
        let _ = tokio::time::timeout(summarizer::patience(proxy, compaction), need.order.finished()).await;
        need.order.finish(Err("summary_late"));
    }
    compaction.outgoing(Extras { stream_usage: proxy.config.stream_usage, cache_marks: proxy.config.cache_marks })
}

/// Learns from a refusal that the client has not seen. Returns whether there is now a different request to try.
async fn recover(proxy: &Arc<Proxy>, call: &Call, trip: &mut Trip) -> bool {
    let refusal = trip
        .relay
        .as_ref()
        .filter(|relay| relay.reply.output_bytes == 0)
        .and_then(|relay| relay.refusal(proxy.config.overflow_pattern.as_ref()));
    let (Some(refusal), Some(compaction)) = (refusal, &mut trip.compaction) else { return false };
    trip.has_learned = true;
    if !compaction.learn(refusal, &trip.outgoing) {
        return false;
    }
    if refusal == Refusal::StaleReasoning {
        compaction.remove_stale_reasoning();
    }
    let next = prepare(proxy, call, compaction).await;
    let differs = !next.is_same_as(&trip.outgoing);
    if differs {
        trip.outgoing = next;
        trip.record.recovered.push(<&str>::from(refusal).to_owned());
    }
    differs
}
