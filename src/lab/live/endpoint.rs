//! The client for the `--live` server, with its spending limit.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use indicatif::ProgressBar;
use parking_lot::Mutex;
use pleat_strategies::Tokens;

use super::action::NextAction;
use super::answers::Answers;
use crate::lab::models::PricedModel;
use crate::runtime::now;
use crate::upstream::{BaseUrl, HeldKey, Upstream, describe, read_body};
use pleat_wire::prices::Money;
use pleat_wire::{
    Api, JSON_TYPE, Message, Mount, Overflow, Refusal, Reply, ReplyReader, Reported, Terms, Usage, as_chat,
};

/// A local model may take minutes to read a long history.
const ANSWER_WAIT: Duration = Duration::from_mins(30);
const RETRY_WAITS: [Duration; 3] = [Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(20)];
const MAX_REPLY: usize = 16 << 20;
/// The safety margin on token counts, because the model's tokenizer may count more than pleat does.
const COUNT_MARGIN: f64 = 1.3;
const SHOWN_OF_REPLY: usize = 300;

pub struct LiveEndpoint {
    upstream: Upstream,
    answers: Answers,
    limit: Money,
    runtime: tokio::runtime::Runtime,
    /// The spend so far. The lock is held during a call, so that calls run one at a time and none is paid for twice.
    account: Mutex<LiveSpend>,
}

/// The number and cost of the calls, either as quoted beforehand or as actually made.
#[derive(Clone, Default)]
pub struct LiveSpend {
    pub calls: usize,
    /// The number of answers that an earlier run has already paid for.
    pub cached: usize,
    /// The cost of the calls. In a quote, this is the most that they can cost.
    pub cost: Money,
    pub is_out_of_money: bool,
    /// The number of answers with neither text nor a tool call.
    pub blanks: usize,
    pub refusals: usize,
    pub first_refusal: Option<String>,
    /// The progress bar, which is `None` while calls are only being quoted.
    progress: Option<ProgressBar>,
    asked: HashSet<blake3::Hash>,
}

pub(super) struct LiveRequest<'a> {
    pub model: &'a PricedModel,
    pub body: Bytes,
    pub cap: Tokens,
    /// Distinguishes repeated answers to the same body in the cache.
    pub attempt: u8,
}

pub(super) enum LiveOutcome {
    Answered(Box<Message>),
    /// The call was not made, but its price has been added to the quote.
    Quoted,
    Refused(Option<Overflow>),
    OutOfMoney,
}

impl LiveEndpoint {
    pub fn new(base: BaseUrl, key: Option<String>, limit: Money, data_dir: &Path) -> anyhow::Result<Self> {
        Ok(Self {
            upstream: Upstream::new("live", base, key.map(HeldKey::Fixed), None),
            answers: Answers::open(data_dir)?,
            limit,
            runtime: tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?,
            account: Mutex::default(),
        })
    }

    pub fn address(&self) -> &str {
        &self.upstream.address
    }

    pub fn account(&self) -> LiveSpend {
        self.account.lock().clone()
    }

    /// Ends the quote. From now on each call is really made, and advances `progress`.
    pub fn start_paying(&self, progress: ProgressBar) {
        *self.account.lock() = LiveSpend { progress: Some(progress), ..LiveSpend::default() };
    }

    pub(super) fn ask(&self, request: &LiveRequest<'_>) -> anyhow::Result<LiveOutcome> {
        let mut account = self.account.lock();
        let key = blake3::hash(&[self.address().as_bytes(), &[0, request.attempt], &request.body].concat());
        let is_new = account.asked.insert(key);
        if let Some(answer) = self.answers.get(key).and_then(|reply| as_chat::answer(reply.as_bytes())) {
            account.cached += usize::from(is_new);
            return Ok(account.take(answer, is_new));
        }
        let most = request.highest_cost();
        let Some(progress) = account.progress.clone() else {
            account.calls += usize::from(is_new);
            account.cost.0 += if is_new { most.0 } else { 0 };
            return Ok(LiveOutcome::Quoted);
        };
        account.is_out_of_money |= account.cost.0 + most.0 > self.limit.0;
        if account.is_out_of_money {
            return Ok(LiveOutcome::OutOfMoney);
        }
        let called = self.runtime.block_on(self.call_with_retries(&request.body));
        let (status, body) = called.with_context(|| format!("cannot ask {}", self.address()))?;
        progress.inc(1);
        let mut reader = ReplyReader::new(Api::Chat, status, &HeaderMap::new(), false);
        reader.feed(body.clone());
        reader.close(true);
        let opening: String = String::from_utf8_lossy(&body).chars().take(SHOWN_OF_REPLY).collect();
        let said = format!("{status}: {}", opening.trim().replace(char::is_control, " "));
        if let Some(answer) = as_chat::answer(&body).filter(|_| status.is_success()) {
            account.calls += 1;
            account.cost.0 += request.cost(&reader.reply).unwrap_or(most).0;
            self.answers.put(key, &body)?;
            return Ok(account.take(answer, is_new));
        }
        let overflow = match reader.refusal(None) {
            Some(Refusal::Overflow(overflow)) => Some(overflow),
            Some(_) => None,
            None if reader.finds_request_invalid() => None,
            None => bail!("{} answered {said}; {}", self.address(), advice(status)),
        };
        account.refusals += 1;
        account.first_refusal.get_or_insert(said);
        Ok(LiveOutcome::Refused(overflow))
    }

    async fn call_with_retries(&self, body: &Bytes) -> anyhow::Result<(StatusCode, Bytes)> {
        for wait in RETRY_WAITS {
            let (status, reply) = self.call(body).await?;
            if status != StatusCode::TOO_MANY_REQUESTS && !status.is_server_error() {
                return Ok((status, reply));
            }
            tokio::time::sleep(wait).await;
        }
        self.call(body).await
    }

    async fn call(&self, body: &Bytes) -> anyhow::Result<(StatusCode, Bytes)> {
        let path = Api::Chat.profile().path;
        let mut headers = HeaderMap::from_iter([(header::CONTENT_TYPE, HeaderValue::from_static(JSON_TYPE))]);
        self.upstream.prepare_headers(&Mount::V1, path, &mut headers).await?;
        let url = self.upstream.url(&Mount::V1, path, None, &headers);
        let request = self.upstream.client().map_err(anyhow::Error::msg)?.post(url).headers(headers).body(body.clone());
        let response = request.timeout(ANSWER_WAIT).send().await.map_err(|error| anyhow!(describe(error)))?;
        Ok((response.status(), read_body(response, MAX_REPLY).await?.into()))
    }
}

impl LiveSpend {
    /// Turns an answer into an outcome. A blank answer counts as refused, because two blank answers would appear to
    /// agree.
    fn take(&mut self, answer: Message, is_new: bool) -> LiveOutcome {
        let is_blank = NextAction::of(&answer).is_blank();
        self.blanks += usize::from(is_blank && is_new);
        if is_blank { LiveOutcome::Refused(None) } else { LiveOutcome::Answered(answer.into()) }
    }
}

impl LiveRequest<'_> {
    /// The cost if nothing is read from a cache and the answer reaches its cap.
    fn highest_cost(&self) -> Money {
        let input =
            (self.model.facts.counter.text(&String::from_utf8_lossy(&self.body)) as f64 * COUNT_MARGIN) as Tokens;
        self.model.cost(now(), &Terms::default(), &Usage { input, output: self.cap, ..Usage::default() })
    }

    fn cost(&self, reply: &Reply) -> Option<Money> {
        match reply.reported {
            Some(Reported::Cost(usd)) => Some(Money::from_usd(usd).capped()),
            _ => reply.usage.map(|usage| self.model.cost(now(), &Terms::default(), &usage)),
        }
    }
}

fn advice(status: StatusCode) -> &'static str {
    match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => "put its key in PLEAT_LIVE_KEY",
        StatusCode::NOT_FOUND => "check --live and --live-model",
        _ if status.is_success() => "this is not a Chat Completions reply, so check --live",
        _ => "run this again later; the answers so far are saved",
    }
}
