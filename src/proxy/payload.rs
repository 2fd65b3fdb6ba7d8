//! The kinds of request that a round-trip can send, and how each is counted and priced.

use std::sync::Arc;

use pleat_strategies::Tokens;

use super::call::Call;
use super::request_body::ReceivedBody;
use crate::registry::Registry;
use crate::runtime::{blocking, blocking_if, now, short_id};
use crate::spend::{Bill, Bypass, Denial, PriceList, Purpose, RoundTrip, ToolUse, UsageForecast};
use pleat_engine::models::{ModelFacts, Requester};
use pleat_engine::{Compaction, OutgoingBody, ReplyAnalysis, RequestState};
use pleat_wire::json::Json;
use pleat_wire::panics::catch_panic;
use pleat_wire::prices::Money;
use pleat_wire::prompt::has_too_many_values;
use pleat_wire::{Api, Options, PlainApi, Splice};

pub enum Payload {
    /// A client's request that goes through the engine.
    Compacted(Box<Compaction>),
    /// A client's request that could not be parsed, and is forwarded unchanged.
    Unparsed(Api, Bypass),
    Plain(Box<PlainRequest>),
    /// A call of another kind, which pleat cannot price.
    Unmetered,
}

/// A request without a history to cut: one that pleat writes itself, or a client's call to a [`PlainApi`].
pub struct PlainRequest {
    pub purpose: Purpose,
    /// The API by which the reply is parsed, and the API's name in the record.
    pub api: Api,
    pub api_name: &'static str,
    pub model: String,
    pub conversation: String,
    pub facts: ModelFacts,
    pub forecast: UsageForecast,
    pub outgoing: OutgoingBody,
}

impl Payload {
    pub async fn of_plain_api(models: &Arc<Registry>, call: &Call, api: PlainApi, received: &ReceivedBody) -> Self {
        let Some(body) = &received.decoded else { return Self::Unparsed(Api::Chat, Bypass::Encoding) };
        if blocking(|| has_too_many_values(body)) {
            return Self::Unparsed(Api::Chat, Bypass::TooComplex);
        }
        let document = Json::new(body);
        let request = blocking(|| document.object());
        if request.fields.is_empty() {
            return Self::Unparsed(Api::Chat, Bypass::NotJson);
        }
        let mut options = blocking(|| api.read_options(&request));
        call.mount.apply_to(&mut options);
        let model = call.model(models, &options.model).await;
        let facts = model.facts(Api::Chat, Requester { client: &call.client.name, now: now(), ..Requester::default() });
        let prompt = blocking(|| catch_panic(|| api.prompt_tokens(&request, |text| facts.counter.text(text))));
        let forecast = UsageForecast::new(prompt.unwrap_or(body.len() as Tokens), &options, None, &facts);
        let wants_usage = options.stream && call.settings.config.stream_usage;
        let usage_option = wants_usage.then(|| Api::Chat.dialect().ask_for_usage(&request, document.span())).flatten();
        let asking = |option| OutgoingBody {
            pieces: Splice::pieces(body, vec![option]),
            hides_usage: true,
            ..OutgoingBody::default()
        };
        Self::Plain(Box::new(PlainRequest {
            purpose: Purpose::Call,
            api: Api::Chat,
            api_name: api.into(),
            model: model.name.clone(),
            conversation: short_id(),
            forecast: if api == PlainApi::Embeddings { forecast.without_output() } else { forecast },
            outgoing: usage_option.map_or_else(|| OutgoingBody::untouched(received.wire.clone()), asking),
            facts,
        }))
    }

    pub fn request(&self) -> Option<&RequestState> {
        if let Self::Compacted(compaction) = self { Some(compaction.request()) } else { None }
    }

    /// Counts the prompt, off the I/O threads if that is slow. Call this before anything that needs its size.
    pub fn count(&self) {
        if let Some(request) = self.request() {
            catch_panic(|| blocking_if(request.is_slow_to_count(), || request.count()));
        }
    }

    pub fn options(&self) -> Option<&Options> {
        self.request().map(|request| &request.received.options)
    }

    /// The API by which the reply is parsed.
    pub fn api(&self) -> Option<Api> {
        match self {
            Self::Compacted(compaction) => Some(compaction.request().received.api),
            Self::Unparsed(api, _) => Some(*api),
            Self::Plain(request) => Some(request.api),
            Self::Unmetered => None,
        }
    }

    pub fn facts(&self) -> Option<&ModelFacts> {
        match self {
            Self::Compacted(compaction) => Some(&compaction.request().facts),
            Self::Plain(request) => Some(&request.facts),
            Self::Unparsed(..) | Self::Unmetered => None,
        }
    }

    pub fn forecast(&self, call: &Call) -> UsageForecast {
        let forecast = match self {
            Self::Compacted(compaction) => {
                let request = compaction.request();
                forecast_at(request, request.size() + request.context.stored_history_tokens.unwrap_or(0))
            }
            Self::Plain(request) => request.forecast.clone(),
            Self::Unparsed(..) | Self::Unmetered => UsageForecast::default(),
        };
        forecast.at_regional_endpoint(call.has_regional_endpoint())
    }

    pub fn highest_cost(&self, call: &Call, model: &str) -> Result<Money, Denial> {
        let facts = self.facts().ok_or(Denial::Unmetered)?;
        self.count();
        let longest = |request| forecast_at(request, max_prompt_tokens(request));
        let forecast = self.request().map_or_else(|| self.forecast(call), longest);
        let forecast = forecast.at_regional_endpoint(call.has_regional_endpoint());
        forecast.highest_cost(facts).ok_or_else(|| Denial::UnpricedModel(model.to_owned()))
    }

    /// Returns the request's sizes, as far as they are known before its reply.
    pub fn sizes(&self) -> ReplyAnalysis {
        let of_plain_request =
            || ReplyAnalysis { window: self.facts().and_then(ModelFacts::window), ..ReplyAnalysis::default() };
        self.request().map_or_else(of_plain_request, ReplyAnalysis::before_reply)
    }

    /// Fills in the record's sizes and cost, and returns what each tool cost.
    pub fn price(&self, models: &Registry, call: &Call, bill: Bill<'_>, record: &mut RoundTrip) -> Vec<ToolUse> {
        let (config, address) = (&call.settings.config, &call.upstream.address);
        let (facts, is_metered) = (self.facts(), !matches!(self, Self::Unmetered));
        // A self-hosted model does not have the price of a hosted model with the same name.
        let is_hosted = facts.map_or(is_metered, |facts| facts.is_hosted);
        let of_model = |name: &str| is_hosted.then(|| models.pricing(config, address, name)).flatten();
        let prices = PriceList { requested: facts.and_then(|facts| facts.pricing.clone()), of_model: &of_model };
        let tools = bill.fill_in(record, &prices);
        record.estimated &= is_metered;
        tools
    }

    /// Adds the cut that this request has made or inherited to its record.
    pub fn describe_cut(&self, record: &mut RoundTrip) {
        if let Self::Compacted(compaction) = self {
            record.cut = compaction.made();
            record.inherited_cut.clone_from(&compaction.request().inherited_from);
        }
    }

    /// Adds the API, the model and the conversation to a record that so far has only the call's own fields.
    pub fn describe(&self, call: &Call, record: RoundTrip) -> RoundTrip {
        match self {
            Self::Compacted(compaction) => {
                let RequestState { context, conversation, received, .. } = compaction.request();
                let arm = context.experiment.as_deref().filter(|_| !call.chose_strategy);
                RoundTrip {
                    strategy: arm.map_or(record.strategy.clone(), str::to_owned),
                    api: received.api.name().to_owned(),
                    model: context.model.name.clone(),
                    conversation: conversation.clone(),
                    session: context.session.clone(),
                    ..record
                }
            }
            Self::Unparsed(api, reason) => {
                RoundTrip { api: api.name().to_owned(), bypass: Some(*reason), conversation: short_id(), ..record }
            }
            Self::Plain(request) => RoundTrip {
                purpose: request.purpose,
                api: request.api_name.to_owned(),
                model: request.model.clone(),
                conversation: request.conversation.clone(),
                ..record
            },
            Self::Unmetered => {
                let api = RoundTrip::UNMETERED_API.to_owned();
                RoundTrip { api, model: without_ids(&call.path), conversation: short_id(), ..record }
            }
        }
    }
}

fn forecast_at(request: &RequestState, prompt: Tokens) -> UsageForecast {
    let received = &request.received;
    let cache_secs = received.options.cache_lifetime_secs.max(received.load().cache_lifetime_secs);
    UsageForecast::new(prompt, &received.options, cache_secs, &request.facts)
}

/// An upper bound on the prompt's size. A history that the server holds, and that pleat has not seen, may fill the
/// window.
fn max_prompt_tokens(request: &RequestState) -> Tokens {
    let window = request.facts.window();
    let unseen = window.filter(|_| request.received.options.server_holds_history());
    let prompt = request.size() + request.context.stored_history_tokens.or(unseen).unwrap_or(0);
    prompt.min(window.unwrap_or(Tokens::MAX))
}

/// Returns the start of a path, without ids. For an unmetered call, the ledger shows it in place of a model.
fn without_ids(path: &str) -> String {
    let is_word =
        |segment: &&str| segment.len() < 30 && segment.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    path.split('/').take(3).take_while(is_word).collect::<Vec<_>>().join("/")
}
