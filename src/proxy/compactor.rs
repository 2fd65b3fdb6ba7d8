//! Drives the engine and answers its needs: it queries the store, runs strategies and starts summaries.

use std::sync::Arc;

use pleat_strategies::Trigger;

use super::arms::Arms;
use super::call::Call;
use super::error::Rejection;
use super::headers::label;
use super::objects::history_path;
use super::payload::Payload;
use super::request_body::ReceivedBody;
use super::services::TripServices;
use super::{held_key, summarizer};
use crate::runtime::{Tasks, blocking, blocking_if, now, short_id};
use crate::spend::Bypass;
use pleat_engine::{Answer, Compaction, Context, Engine, Fallback, Need, RequestState, StepResult, SummaryNeed};
use pleat_wire::Api;
use pleat_wire::json::Json;
use pleat_wire::listing::Server;
use pleat_wire::panics::catch_panic;
use pleat_wire::prompt::{Memo, Scan};

/// A shorter body fits in any window, so the model's window need not be looked up for it.
const MIN_WINDOW_BYTES: usize = 4096;

pub struct Compactor {
    pub engine: Arc<Engine>,
    pub summaries: Tasks,
    services: Arc<TripServices>,
    /// Assigns conversations to strategies when the settings have a `[split]` table.
    arms: Arms,
}

impl Compactor {
    pub fn new(engine: Arc<Engine>, services: Arc<TripServices>) -> Self {
        Self { engine, summaries: Tasks::default(), services, arms: Arms::default() }
    }

    /// Parses a request and finds its conversation. A request that cannot be parsed is forwarded unchanged.
    pub async fn open(
        &self,
        call: &Call,
        api: Api,
        received: &ReceivedBody,
        is_preview: bool,
    ) -> Result<Payload, Rejection> {
        let memo = self.engine.memo.of(&call.client.name);
        let scan = scan(&memo, call, api, received);
        // A request can continue a history that the provider stores. With a shared provider key, it must be this
        // client's own.
        let stored_history = match (&scan, &received.decoded) {
            (Ok(scan), _) => scan.options.stored_history.clone(),
            (Err(_), Some(body)) if call.shares_held_key() => {
                blocking(|| api.dialect().read_options(&Json::new(body).object()).stored_history)
            }
            _ => None,
        };
        held_key::check_body(&self.services.objects, call, received, stored_history.as_ref()).await?;
        let scan = match scan {
            Ok(scan) => scan,
            Err(reason) => return Ok(Payload::Unparsed(api, reason)),
        };
        let mut context = self.context(call, &scan, is_preview).await;
        let counter = context.model.counter(api);
        let is_slow = scan.is_slow_to_read();
        let Some(request) = catch_panic(|| blocking_if(is_slow, || memo.read(scan, &counter))) else {
            return Ok(Payload::Unparsed(api, Bypass::InternalError));
        };
        if let Some(split) =
            call.settings.split.as_ref().filter(|_| !call.chose_strategy && call.trigger != Trigger::Off)
        {
            self.arms.assign(self.services.accounting.store(), split, &request, &mut context).await;
        }
        let mut compaction = Box::new(Compaction::new(&self.engine, request, context));
        self.advance(call, &mut compaction).await;
        Ok(Payload::Compacted(compaction))
    }

    async fn context(&self, call: &Call, scan: &Scan, is_preview: bool) -> Context {
        let config = &call.settings.config;
        let model = call.model(&self.services.models, &scan.options.model).await;
        if scan.options.window.is_none() && scan.body_bytes() > MIN_WINDOW_BYTES {
            self.services.models.load_for_window(&model, &call.upstream, &call.headers).await;
        }
        // A request that continues a history stored at the provider joins that history's session and conversation.
        let stored = match &scan.options.stored_history {
            Some(history) => self.services.objects.find_one(&call.upstream.address, &history_path(history)).await,
            None => None,
        };
        let own_stored = stored.as_ref().filter(|stored| stored.client == call.client.name);
        let session = call.session.clone().or_else(|| label(scan.options.session.as_ref()?));
        let is_own_summarizer =
            config.summary_upstream.as_ref().is_none_or(|other| other.address == call.upstream.address);
        Context {
            client: call.client.name.clone(),
            session: session.or_else(|| own_stored?.session.clone()),
            hints: call.hints.clone(),
            default_id: own_stored.map_or_else(short_id, |stored| stored.conversation.clone()),
            stored_history_tokens: stored.map(|stored| stored.tokens),
            must_wait_for_summary: is_own_summarizer && model.server() == Server::LlamaCpp,
            needs_cache_marks: (scan.api.profile().needs_cache_marks)(&model.name, call.upstream.base.host()),
            budget: config.budget,
            harness_compaction: call.harness_compaction(&model.name),
            model,
            betas: call.betas(),
            window: scan.options.window,
            strategy: call.strategy.clone(),
            experiment: call.chose_strategy.then(|| call.strategy.name.clone()),
            trigger: call.trigger,
            thresholds: config.thresholds,
            conventions: config.conventions.clone(),
            recalls: config.recalls,
            keeps_warm: config.keeps_warm,
            keeps_text: config.shows_text(call.client.is_named),
            is_preview,
            now: now(),
        }
    }

    /// Steps the engine until it is done, and answers each of its needs.
    pub async fn advance(&self, call: &Call, compaction: &mut Compaction) {
        let mut answer = Answer::Nothing;
        loop {
            let is_slow = compaction.is_next_step_slow();
            answer = match catch_panic(|| blocking_if(is_slow, || compaction.step(answer))) {
                Some(StepResult::Continue) => Answer::Nothing,
                Some(StepResult::Needs(need)) => {
                    self.meet(call, compaction.request(), need).await.unwrap_or(Answer::Nothing)
                }
                Some(StepResult::Done) | None => return,
            };
        }
    }

    /// Answers one need. Errors from the store are dropped here, because the store has counted and logged them.
    async fn meet(&self, call: &Call, request: &RequestState, need: Need) -> Option<Answer> {
        let store = self.services.accounting.store();
        Some(match need {
            Need::Lookup(lookup) => {
                if !lookup.delay.is_zero() {
                    tokio::time::sleep(lookup.delay).await;
                }
                Answer::Stored(Box::new(store.find(&lookup).await.ok()?))
            }
            Need::Openings(key) => Answer::Openings(store.find_openings(key).await.ok()?),
            Need::Save(row) => Answer::Saved(store.save_cut(row, request.context.now).await.ok()?),
            Need::Plan(job) => Answer::Plan(tokio::task::spawn_blocking(move || job.run()).await.ok()?),
            Need::Summary(SummaryNeed { pending, request: wanted, must_wait }) => {
                if let Some(wanted) = wanted {
                    summarizer::start(&self.services, &self.summaries, call, request, wanted, pending.clone());
                }
                if must_wait {
                    let _ = tokio::time::timeout(summarizer::max_wait(call, request), pending.finished()).await;
                    // This has no effect if the summary has arrived.
                    pending.finish(Err(Fallback::SummaryLate));
                }
                Answer::Nothing
            }
        })
    }
}

fn scan(memo: &Memo, call: &Call, api: Api, received: &ReceivedBody) -> Result<Scan, Bypass> {
    let body = received.decoded.clone().ok_or(Bypass::Encoding)?;
    let known = received.known_prefix.as_ref();
    let scan = || memo.scan_if_quick(api, body.clone(), known)?.map_or_else(|| blocking(|| memo.scan(api, body)), Ok);
    let mut scan = catch_panic(scan).ok_or(Bypass::InternalError)??;
    // Bedrock's other models use the same path as Claude, with other body formats.
    if api == Api::Messages && call.mount.is_bedrock() && scan.options.cloud_version.is_none() {
        return Err(Bypass::NoHistory);
    }
    call.mount.apply_to(&mut scan.options);
    Ok(scan)
}
