//! One round-trip in progress. It records itself exactly once: before its last event is released, or when dropped.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{HeaderName, HeaderValue, Response, header};
use pleat_strategies::Tokens;

use super::Proxy;
use super::body::{self, Body, Received};
use super::call::Call;
use super::error::Rejection;
use super::relay::{End, Relay};
use crate::config::Client;
use crate::engine::{Compaction, Outgoing, Settlement};
use crate::models::Facts;
use crate::prices::{Money, Prices};
use crate::runtime::{now, random, short_id};
use crate::spend::{JournalLine, Miss, Outcome, Purpose, Reservation, RoundTrip, ToolUse, Totals};
use crate::upstream::remove_hop_by_hop;
use crate::wire::{Api, Reply, Usage};

const OUTPUT_BYTES_PER_TOKEN: usize = 4;
const MOST_TOOLS: usize = 512;

pub struct Trip {
    pub record: RoundTrip,
    pub compaction: Option<Compaction>,
    /// For a call that has no compaction: the model's facts, and the size of the prompt.
    pub pricing: Option<(Facts, Tokens)>,
    pub outgoing: Outgoing,
    pub relay: Option<Relay>,
    /// The refusal in this reply has been learned from.
    pub has_learned: bool,
    pub hold: Option<Reservation>,
    pub received: Option<Received>,
    proxy: Arc<Proxy>,
    client: Arc<Client>,
    api: Api,
    started: Instant,
    /// A request is with the provider, which may bill for it even if nobody waits for the reply.
    is_sent: bool,
    is_recorded: bool,
}

impl Trip {
    pub fn begin(proxy: &Arc<Proxy>, call: &Call, api: Api) -> Self {
        let record = RoundTrip {
            // Round-trips of the same millisecond are put in order by their ids.
            id: format!("{:016x}{:012x}", jiff::Timestamp::now().as_nanosecond(), random() >> 16),
            at: now(),
            client: call.client.name.clone(),
            upstream: call.upstream.name.clone(),
            api: api.name().to_owned(),
            harness: call.harness.clone(),
            session: call.session.clone(),
            tag: call.tag.clone(),
            conversation: short_id(),
            strategy: call.strategy.name.to_string(),
            ..RoundTrip::default()
        };
        Self {
            record,
            compaction: None,
            pricing: None,
            outgoing: Outgoing::default(),
            relay: None,
            has_learned: false,
            hold: None,
            received: None,
            proxy: proxy.clone(),
            client: call.client.clone(),
            api,
            started: call.arrived,
            is_sent: false,
            is_recorded: false,
        }
    }

    /// For a request that pleat turns away itself, which is no round-trip.
    pub fn cancel(mut self) {
        self.is_recorded = true;
    }

    /// Sends `outgoing`, and reads the reply far enough to see whether it is a refusal.
    pub async fn send(&mut self, call: &Call, hold: Duration) -> Result<(), Rejection> {
        let patience = self.proxy.config.idle_timeout;
        let original =
            self.received.as_ref().filter(|_| self.outgoing.is_untouched).map(|received| [received.wire.clone()]);
        let pieces = original.as_ref().map_or(&self.outgoing.pieces[..], |wire| wire);
        (self.relay, self.is_sent, self.has_learned) = (None, true, false);
        let sent = self.compaction.as_ref().map(|compaction| (compaction.sent.clone(), compaction.received.clone()));
        // What is new is counted while the provider works.
        let count = async move {
            tokio::task::yield_now().await;
            sent.map(|(sent, received)| (sent.tokens(), received.tokens()))
        };
        let (answer, _) = tokio::join!(biased; call.post(pieces, original.is_some(), patience), count);
        let answer = answer.inspect_err(|rejection| {
            (self.record.status, self.record.outcome, self.is_sent) =
                (rejection.status.as_u16(), Outcome::Unreachable, false);
        })?;
        self.relay.insert(Relay::new(self.api, answer, patience, self.outgoing.hides_usage)).open(hold).await;
        Ok(())
    }

    pub fn into_response(mut self) -> Response<Body> {
        let Some(relay) = &mut self.relay else { return Response::new(body::whole("")) };
        let (status, mut headers, is_whole) = (relay.status, relay.headers.clone(), relay.end == Some(End::Clean));
        remove_hop_by_hop(&mut headers);
        headers.remove(header::CONTENT_LENGTH);
        let sizes = self
            .compaction
            .iter()
            .flat_map(|it| [("x-pleat-tokens-received", it.received_size()), ("x-pleat-tokens-sent", it.size())]);
        headers.extend(sizes.map(|(name, tokens)| (HeaderName::from_static(name), tokens.into())));
        let words = [
            ("x-pleat-conversation", Some(&self.record.conversation)),
            ("x-pleat-bypass", self.record.bypass.as_ref()),
        ];
        headers.extend(
            words
                .into_iter()
                .filter_map(|(name, word)| Some((HeaderName::from_static(name), HeaderValue::from_str(word?).ok()?))),
        );
        let body = if is_whole {
            let bytes = relay.take().unwrap_or_default();
            self.finish();
            body::whole(bytes)
        } else {
            body::streamed(futures_util::stream::try_unfold(self, Self::next_chunk))
        };
        let mut response = Response::new(body);
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        response
    }

    async fn next_chunk(mut self) -> io::Result<Option<(bytes::Bytes, Self)>> {
        while let Some(relay) = &mut self.relay {
            let (chunk, end, saw_last) = (relay.take(), relay.end, relay.saw_last);
            if chunk.is_none() && end.is_none() {
                relay.pump().await;
                continue;
            }
            if relay.is_over() {
                self.finish();
            }
            if chunk.is_some() || saw_last || end == Some(End::Clean) {
                return Ok(chunk.map(|chunk| (chunk, self)));
            }
            // The client must see that the reply broke, but first all that came before.
            tokio::task::yield_now().await;
            return Err(io::Error::other("the upstream's reply broke off"));
        }
        Ok(None)
    }

    pub fn finish(&mut self) {
        if std::mem::replace(&mut self.is_recorded, true) {
            return;
        }
        self.note_outcome();
        let unanswered = Reply::default();
        let reply = self.relay.as_ref().map_or(self.is_sent.then_some(&unanswered), |relay| {
            let reply = &relay.reply;
            let is_billed =
                reply.usage.is_some() || reply.output_bytes > 0 || (relay.status.is_success() && reply.error.is_none());
            is_billed.then_some(reply)
        });
        let mut settlement = self.compaction.as_mut().map(|compaction| compaction.settle(reply)).unwrap_or_default();
        let facts = self.compaction.as_ref().map(|it| &it.facts).or(self.pricing.as_ref().map(|(facts, _)| facts));
        let mut record = std::mem::take(&mut self.record);
        (record.received, record.sections, record.window) =
            (settlement.received, settlement.sections, facts.and_then(Facts::window));
        record.cut = self.compaction.as_ref().and_then(|compaction| compaction.made.clone());
        record.cost = Some(Money(0));
        let mut tools = Vec::new();
        if let Some(reply) = reply {
            let prompt = self.pricing.as_ref().map_or(settlement.sections.total(), |(_, prompt)| *prompt);
            (record.usage, record.estimated) = usage(reply, prompt, settlement.likely_cached);
            let prices = price(&mut record, reply, facts, &settlement);
            tools = self.tools(reply, &record.usage, prices);
        }
        let line = LogLine(record.clone());
        // The line is written when this task ends or is dropped, and so after the reply has gone out.
        tokio::spawn(async move { drop(line) });
        self.proxy.metrics.record(&record);
        let mut tally = self.proxy.tally.lock();
        tally.0 += Totals::of(&record);
        tally.1 += record.sections;
        drop(tally);
        let accounts = self.client.account_keys(&record);
        self.proxy.ledger.append(JournalLine { trip: record, tip: settlement.tip.take(), tools, accounts });
    }

    fn note_outcome(&mut self) {
        let record = &mut self.record;
        record.latency_ms = self.started.elapsed().as_millis() as u64;
        let Some(relay) = &self.relay else { return };
        record.status = relay.status.as_u16();
        record.first_token_ms = relay.first_content.map(|at| (at - self.started).as_millis() as u64);
        // Some servers never send the closing event.
        let is_complete = relay.saw_last || (relay.reply.finished && relay.reply.usage.is_some());
        record.outcome = match relay.end {
            _ if relay.reply.error.is_some() || !relay.status.is_success() => Outcome::Error,
            _ if is_complete => Outcome::Completed,
            Some(_) => Outcome::Interrupted,
            None => Outcome::Abandoned,
        };
        let refusal = relay.refusal(self.proxy.config.overflow_pattern.as_ref());
        record.refusal = refusal.map(|refusal| <&str>::from(refusal).to_owned());
        // It came too late for a retry, but the harness's own retry can profit.
        if let (Some(refusal), Some(compaction), false) = (refusal, &mut self.compaction, self.has_learned) {
            compaction.learn(refusal, &self.outgoing);
        }
    }

    /// Tools stand first in a prompt, so they are the first to be read from the cache, or written to it.
    fn tools(&self, reply: &Reply, usage: &Usage, prices: Option<Prices>) -> Vec<ToolUse> {
        let Some(compaction) = &self.compaction else { return Vec::new() };
        let tool = |(name, tokens): (Arc<str>, Tokens)| {
            let carried = match usage {
                Usage { cache_read: 1.., .. } => Usage { cache_read: tokens, ..Usage::default() },
                Usage { cache_write: 1.., .. } => Usage { cache_write: tokens, ..Usage::default() },
                _ => Usage { input: tokens, ..Usage::default() },
            };
            let calls = reply.calls.iter().filter(|called| **called == *name).count() as u64;
            let name = if name.len() > 100 { super::call::label(&name).unwrap_or_default().into() } else { name };
            ToolUse(name, tokens, prices.map(|prices| prices.cost(&carried)).unwrap_or_default(), calls)
        };
        compaction.sent.tools().into_iter().take(MOST_TOOLS).map(tool).collect()
    }
}

struct LogLine(RoundTrip);

impl Drop for LogLine {
    fn drop(&mut self) {
        tracing::info!("{}", self.0);
    }
}

impl Drop for Trip {
    fn drop(&mut self) {
        crate::runtime::survive(|| self.finish());
    }
}

/// The reported usage, filled in by estimates where the reply ended without it. Also tells whether it was.
fn usage(reply: &Reply, prompt: Tokens, likely_cached: Tokens) -> (Usage, bool) {
    let output = reply.output_bytes.div_ceil(OUTPUT_BYTES_PER_TOKEN) as Tokens;
    match reply.usage {
        Some(usage) if reply.finished || usage.output >= output => (usage, !reply.finished && reply.error.is_none()),
        Some(usage) => (Usage { output, ..usage }, true),
        None => (
            Usage {
                input: prompt.saturating_sub(likely_cached),
                cache_read: likely_cached,
                output,
                ..Usage::default()
            },
            true,
        ),
    }
}

/// Fills in the record's money, and returns the prices that applied.
fn price(record: &mut RoundTrip, reply: &Reply, facts: Option<&Facts>, settlement: &Settlement) -> Option<Prices> {
    let prices_for = |usage: &Usage| facts?.prices(&reply.service_tier, usage.prompt());
    let prices = prices_for(&record.usage);
    let cost_of = |usage: &Usage| Some(prices_for(usage)?.cost(usage));
    record.cost = reply.cost_usd.map(|usd| Money::from_usd(usd).for_one_trip()).or(cost_of(&record.usage));
    record.beyond_window = settlement.is_beyond_window;
    record.saved = match settlement.without_pleat.as_ref().and_then(cost_of).zip(cost_of(&record.usage)) {
        _ if record.purpose == Purpose::Summary => Money(-record.cost.unwrap_or_default().0),
        Some((without, with)) if !record.beyond_window => Money(without.0 - with.0),
        _ => Money(0),
    };
    record.miss = settlement.miss.map(|(reason, tokens)| {
        let (written, none) = (tokens.min(record.usage.cache_write), Usage::default());
        let (paid, if_hit) =
            (Usage { input: tokens - written, cache_write: written, ..none }, Usage { cache_read: tokens, ..none });
        Miss {
            reason,
            tokens,
            cost: Money(prices.map_or(0, |prices| prices.cost(&paid).0 - prices.cost(&if_hit).0).max(0)),
        }
    });
    prices
}
