//! `/metrics`. Names and labels are public, and listed in `docs/metrics.md`.

use std::collections::{BTreeMap, HashSet};

use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry, TextEncoder};

use super::plan_use::Windows;
use super::{BudgetStatus, Outcome, Purpose, RoundTrip, WindowKey, WindowUse};
use crate::config::Roster;
use crate::runtime::now;
use crate::store::Store;
use pleat_wire::PlanWindow;
use pleat_wire::prices::Money;

/// Clients choose the model names, so beyond this many the label is `other`.
const MAX_MODELS: usize = 100;
/// Only this many clients get zero-valued series in advance. The others get theirs with their first call.
const MAX_INTRODUCED: usize = 1000;
/// Only this many limits get gauges, the most used first.
const MAX_BUDGETS: usize = 2000;
/// Providers choose the names of subscription windows, so their number is bounded.
const MAX_PLAN_WINDOWS: usize = 1000;
/// For each subscription window, only this many of the costliest sessions and projects get a series.
const MAX_SHARES: usize = 20;
const PLAN_WINDOW: [&str; 4] = ["client", "plan", "account", "window"];
const SOURCE: [&str; 4] = ["upstream", "model", "client", "team"];
const BUDGET: [&str; 3] = ["client", "team", "period"];
const TOKEN_KINDS: [&str; 4] = ["input", "cache_read", "cache_write", "output"];
const SECONDS: [f64; 12] = [0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 600.0];
const DOLLARS: [f64; 11] = [0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0];
const SHARES: [f64; 10] = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0];

/// Counters whose names end in `_usd_total` count in billionths of a dollar, and are scaled when they are read.
pub struct Metrics {
    registry: Registry,
    models: Mutex<HashSet<String>>,
    plan_windows: Mutex<BTreeMap<WindowKey, PlanWindow>>,
    round_trips: IntCounterVec,
    tokens: IntCounterVec,
    section_tokens: IntCounterVec,
    received_tokens: IntCounterVec,
    cost: IntCounterVec,
    plan_cost: IntCounterVec,
    savings: IntCounterVec,
    unpriced: IntCounterVec,
    cuts: IntCounterVec,
    fallbacks: IntCounterVec,
    cache_breaks: IntCounterVec,
    cache_break_cost: IntCounterVec,
    bypasses: IntCounterVec,
    refusals: IntCounterVec,
    rejections: IntCounterVec,
    store_faults: IntCounterVec,
    store_failing: GaugeVec,
    reload_failing: GaugeVec,
    budget_spent: GaugeVec,
    budget_limit: GaugeVec,
    plan_used: GaugeVec,
    plan_reset: GaugeVec,
    trip_cost: HistogramVec,
    window_fill: HistogramVec,
    latency: HistogramVec,
    first_token: HistogramVec,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        fn add<M: Collector + Clone + 'static>(registry: &Registry, metric: M) -> prometheus::Result<M> {
            registry.register(Box::new(metric.clone())).map(|()| metric)
        }
        let registry = Registry::new_custom(Some("pleat".to_owned()), None)?;
        let counter = |name: &str, help: &str, labels: &[&str]| {
            add(&registry, IntCounterVec::new(Opts::new(name, help), labels)?)
        };
        let by_source = |name, help, more: &[&str]| counter(name, help, &[&SOURCE[..], more].concat());
        let gauge =
            |name: &str, help: &str, labels: &[&str]| add(&registry, GaugeVec::new(Opts::new(name, help), labels)?);
        let histogram = |name: &str, help: &str, buckets: &[f64]| {
            add(&registry, HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.into()), &SOURCE[..2])?)
        };
        let metrics = Self {
            round_trips: by_source("round_trips_total", "Calls of a model.", &["api", "purpose", "outcome"])?,
            tokens: by_source("tokens_total", "Billed tokens, in disjoint kinds.", &["kind", "estimated"])?,
            section_tokens: by_source("section_tokens_total", "Prompt tokens sent, by section.", &["section"])?,
            received_tokens: by_source("received_tokens_total", "Prompt tokens before any cut.", &[])?,
            cost: by_source("cost_usd_total", "The cost of the round-trips that have a price.", &[])?,
            plan_cost: by_source("plan_cost_usd_total", "The part of the cost that plans cover, at API prices.", &[])?,
            savings: by_source("savings_usd_total", "Estimated savings: net is gain less loss.", &["effect"])?,
            unpriced: by_source("unpriced_round_trips_total", "Round-trips whose price is unknown.", &[])?,
            cuts: counter("cuts_total", "Cuts made.", &["strategy", "reason"])?,
            fallbacks: counter(
                "fallbacks_total",
                "Cuts that fell back to a simpler strategy.",
                &["strategy", "reason"],
            )?,
            cache_breaks: counter("cache_breaks_total", "Round-trips that lost their cached prefix.", &["reason"])?,
            cache_break_cost: counter("cache_break_cost_usd_total", "What those losses cost.", &["reason"])?,
            bypasses: counter("bypasses_total", "Requests forwarded unread.", &["reason"])?,
            refusals: counter(
                "refusals_total",
                "Providers' refusals that pleat understood.",
                &["reason", "recovered"],
            )?,
            rejections: counter("rejections_total", "Requests that pleat itself answered with an error.", &["reason"])?,
            store_faults: counter("store_faults_total", "Failed reads and writes of the store.", &[])?,
            store_failing: gauge("store_failing", "1 if the last use of the store failed.", &[])?,
            reload_failing: gauge("reload_failing", "1 if the last reload of the settings was refused.", &[])?,
            budget_spent: gauge("budget_spent_usd", "Spent in the current period.", &BUDGET)?,
            budget_limit: gauge("budget_limit_usd", "The limit for the period.", &BUDGET)?,
            plan_used: gauge("plan_window_used_ratio", "The used share of a subscription's window.", &PLAN_WINDOW)?,
            plan_reset: gauge("plan_window_reset_timestamp_seconds", "When that window resets.", &PLAN_WINDOW)?,
            trip_cost: histogram("round_trip_cost_usd", "The cost of a round-trip.", &DOLLARS)?,
            window_fill: histogram("window_fill_ratio", "The prompt as a share of the window.", &SHARES)?,
            latency: histogram("round_trip_duration_seconds", "From the request to the end of the reply.", &SECONDS)?,
            first_token: histogram(
                "time_to_first_token_seconds",
                "From the request to the reply's first content.",
                &SECONDS,
            )?,
            models: Mutex::default(),
            plan_windows: Mutex::default(),
            registry,
        };
        // Create the series now, because an alert on an increase needs it before its first event.
        metrics.refusals.with_label_values(&["overflow", "false"]);
        Ok(metrics)
    }

    /// Applies new settings or new keys.
    pub fn follow(&self, roster: &Roster) {
        // The next scrape sets the gauges of the limits that still exist.
        self.budget_spent.reset();
        self.budget_limit.reset();
        for client in roster.clients().filter(|client| client.is_named).take(MAX_INTRODUCED) {
            let team = client.team_name().unwrap_or_default();
            roster
                .config
                .upstreams
                .iter()
                .for_each(|upstream| self.introduce([&upstream.name, "", &client.name, team]));
        }
    }

    /// Creates a client's counters at zero, without a model, so that its first spend shows as an increase.
    fn introduce(&self, source: [&str; SOURCE.len()]) {
        for counter in [&self.cost, &self.unpriced, &self.received_tokens] {
            counter.with_label_values(&source);
        }
        self.round_trips
            .with_label_values(&[&source[..], &["", Purpose::Call.into(), Outcome::Completed.into()]].concat());
        for kind in TOKEN_KINDS {
            self.tokens.with_label_values(&[&source[..], &[kind, "false"]].concat());
        }
    }

    pub fn record(&self, trip: &RoundTrip) {
        let source =
            [&*trip.upstream, self.model_label(&trip.model), &*trip.client, trip.team.as_deref().unwrap_or_default()];
        let add = |counter: &IntCounterVec, more: &[&str], amount: u64| {
            counter.with_label_values(&[&source[..], more].concat()).inc_by(amount);
        };
        let observe = |histogram: &HistogramVec, value: f64| histogram.with_label_values(&source[..2]).observe(value);
        add(&self.round_trips, &[&trip.api, trip.purpose.into(), trip.outcome.into()], 1);
        let usage = &trip.usage;
        let estimated = if trip.estimated { "true" } else { "false" };
        let kinds = TOKEN_KINDS.into_iter().zip([usage.input, usage.cache_read, usage.cache_write, usage.output]);
        kinds.for_each(|(kind, tokens)| add(&self.tokens, &[kind, estimated], tokens));
        if usage.prompt() > 0 {
            trip.sections.iter().for_each(|(section, tokens)| add(&self.section_tokens, &[section.name()], tokens));
            add(&self.received_tokens, &[], trip.received);
            trip.window.inspect(|&window| observe(&self.window_fill, usage.prompt() as f64 / window as f64));
        }
        match trip.cost {
            Some(Money(0)) if usage.prompt() == 0 => {}
            Some(cost) => {
                add(&self.cost, &[], cost.0.unsigned_abs());
                if trip.is_under_plan() {
                    add(&self.plan_cost, &[], cost.0.unsigned_abs());
                }
                add(&self.savings, &["gain"], trip.saved.0.max(0).unsigned_abs());
                add(&self.savings, &["loss"], trip.saved.0.min(0).unsigned_abs());
                observe(&self.trip_cost, cost.usd());
            }
            None => add(&self.unpriced, &[], 1),
        }
        if trip.outcome == Outcome::Completed {
            observe(&self.latency, trip.latency_ms as f64 / 1000.0);
        }
        trip.first_token_ms.inspect(|&millis| observe(&self.first_token, millis as f64 / 1000.0));
        self.record_events(trip);
        for (key, window) in WindowKey::of(trip) {
            let mut windows = self.plan_windows.lock();
            if windows.len() < MAX_PLAN_WINDOWS || windows.contains_key(&key) {
                windows.insert(key, window.clone());
            }
        }
    }

    fn record_events(&self, trip: &RoundTrip) {
        if let Some(cut) = &trip.cut {
            self.cuts.with_label_values(&[&*trip.strategy, cut.reason.into()]).inc();
            cut.fallback.inspect(|cause| self.fallbacks.with_label_values(&[&*trip.strategy, cause.into()]).inc());
        }
        if let Some(miss) = trip.miss {
            let reason = [<&str>::from(miss.reason)];
            self.cache_breaks.with_label_values(&reason).inc();
            self.cache_break_cost.with_label_values(&reason).inc_by(miss.cost.0.unsigned_abs());
        }
        let refusals = trip
            .recovered
            .iter()
            .map(|reason| (reason, "true"))
            .chain(trip.refusal.iter().map(|reason| (reason, "false")));
        refusals.for_each(|(reason, recovered)| self.refusals.with_label_values(&[reason.into(), recovered]).inc());
        trip.bypass.inspect(|reason| self.bypasses.with_label_values(&[<&str>::from(reason)]).inc());
    }

    pub fn set_reload_failing(&self, is_failing: bool) {
        self.reload_failing.with_label_values::<&str>(&[]).set(u8::from(is_failing).into());
    }

    pub fn count_rejection(&self, reason: &str) {
        self.rejections.with_label_values(&[reason]).inc();
    }

    /// Sets the gauges of the limits. `budgets` must have the most used first.
    pub(super) fn set_budgets(&self, budgets: &[BudgetStatus]) {
        for (rank, budget) in budgets.iter().enumerate() {
            let [client, team] = [&budget.account.client, &budget.account.team].map(|it| it.as_deref().unwrap_or(""));
            for (gauge, amount) in [(&self.budget_spent, budget.spent), (&self.budget_limit, budget.account.limit)] {
                let labels = [client, team, budget.period()];
                if rank < MAX_BUDGETS {
                    gauge.with_label_values(&labels).set(amount.usd());
                } else {
                    let _ = gauge.remove_label_values(&labels);
                }
            }
        }
    }

    pub fn text(&self, store: &Store) -> String {
        const NONE: &[&str] = &[];
        let faults = self.store_faults.with_label_values(NONE);
        faults.inc_by(store.faults().saturating_sub(faults.get()));
        self.store_failing.with_label_values(NONE).set(u8::from(store.is_failing()).into());
        let mut families = {
            let mut windows = self.plan_windows.lock();
            windows.retain(|_, window| window.resets_at > now());
            self.show_plan_windows(&windows);
            self.registry.gather()
        };
        for metric in
            families.iter_mut().filter(|family| family.name().ends_with("_usd_total")).flat_map(|it| it.mut_metric())
        {
            let mut dollars = prometheus::proto::Counter::default();
            dollars.set_value(metric.get_counter().get_value() / 1e9);
            metric.set_counter(dollars);
        }
        TextEncoder::new().encode_to_string(&families).unwrap_or_default()
    }

    fn show_plan_windows(&self, windows: &BTreeMap<WindowKey, PlanWindow>) {
        self.plan_used.reset();
        self.plan_reset.reset();
        for (WindowKey { client, plan, account, name }, window) in windows {
            let labels = [client, plan, account, name];
            self.plan_used.with_label_values(&labels).set(window.used);
            self.plan_reset.with_label_values(&labels).set(window.resets_at as f64 / 1000.0);
        }
    }

    fn model_label<'a>(&self, model: &'a str) -> &'a str {
        let mut models = self.models.lock();
        let is_listed = models.contains(model) || (models.len() < MAX_MODELS && models.insert(model.to_owned()));
        if is_listed { model } else { "other" }
    }
}

/// Formats each session's and project's estimated share of the subscription windows. These series are built for each
/// scrape, because not every scraper may see those names.
pub(super) fn plan_shares_text(windows: &Windows) -> prometheus::Result<String> {
    let registry = Registry::new();
    let gauge = |label: &str| {
        let help = format!("The share of a subscription's window that a {label} is estimated to have used.");
        let options = Opts::new(format!("pleat_plan_window_{label}_used_ratio"), help);
        let gauge = GaugeVec::new(options, &[&PLAN_WINDOW[..], &[label]].concat())?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let (of_sessions, of_projects) = (gauge("session")?, gauge("project")?);
    for (WindowKey { client, plan, account, name }, window) in windows.iter().take(MAX_PLAN_WINDOWS) {
        for (gauge, costs) in [(&of_sessions, &window.sessions), (&of_projects, &window.projects)] {
            for (user, cost) in WindowUse::ranked(costs).into_iter().take(MAX_SHARES) {
                if let Some(share) = window.share_of(cost) {
                    gauge.with_label_values(&[client, plan, account, name, user]).set(share);
                }
            }
        }
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
