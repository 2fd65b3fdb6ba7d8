//! The one service through which a round-trip is admitted and recorded: in the ledger, the limits, the metrics, the
//! spans, the tally and the log.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::metrics::plan_shares_text;
use super::{
    JournalLine, Ledger, LedgerRole, LostRecords, Metrics, ParentSpan, PlanUse, RoundTrip, Spans, SpendLimits, Tally,
};
use crate::config::{Config, LogFormat, Roster};
use crate::runtime::{blocking, now};
use crate::store::Store;

/// After this long, a scrape is answered without the metrics on subscriptions.
const SHARES_WAIT: Duration = Duration::from_secs(2);

pub struct Accounting {
    pub ledger: Arc<Ledger>,
    pub limits: SpendLimits,
    pub metrics: Metrics,
    pub plans: PlanUse,
    /// Running totals of this process. They are kept only while there is a subscriber.
    pub tally: watch::Sender<Tally>,
    spans: Option<Spans>,
}

impl Accounting {
    pub fn new(
        store: Arc<Store>,
        config: &Arc<Config>,
        role: LedgerRole,
        spans: Option<Spans>,
    ) -> anyhow::Result<Self> {
        let ledger = Arc::new(Ledger::new(store, config.clone(), role));
        let limits = SpendLimits::new(ledger.clone());
        let (plans, tally) = Default::default();
        Ok(Self { ledger, limits, metrics: Metrics::new()?, plans, tally, spans })
    }

    pub fn store(&self) -> &Arc<Store> {
        self.ledger.store()
    }

    /// The settings that are in force now.
    pub fn config(&self) -> Arc<Config> {
        self.ledger.config()
    }

    /// Applies new settings or new keys.
    pub fn follow(&self, roster: &Arc<Roster>) {
        self.ledger.follow(roster);
        self.metrics.follow(roster);
    }

    /// Reports a final record in this process's metrics, spans, tally and log. It does not write to the ledger.
    pub fn announce(&self, line: &JournalLine, parent: impl FnOnce() -> ParentSpan) {
        self.metrics.record(&line.trip);
        if let Some(spans) = &self.spans {
            spans.record(&line.trip, &parent());
        }
        if !self.tally.is_closed() {
            self.tally.send_modify(|tally| tally.add(line));
        }
        let line = LogLine(line.trip.clone(), self.config().log_format);
        tokio::spawn(async move { drop(line) });
    }

    /// Returns the metrics in Prometheus's format. Sessions and projects are named only if `shows_names`.
    pub async fn metrics_text(&self, shows_names: bool) -> String {
        // If the store is down, the gauges keep their last values.
        let _ = self.limits.publish(&self.metrics).await;
        let shares = if shows_names { self.plan_shares_text().await.unwrap_or_default() } else { String::new() };
        self.metrics.text(self.store()) + &shares
    }

    /// Returns `None` instead of making a scrape wait for a store that is down.
    async fn plan_shares_text(&self) -> Option<String> {
        if self.store().is_failing() {
            return None;
        }
        let read = async { self.plans.read(&mut self.store().connect().await.ok()?, now()).await.ok() };
        plan_shares_text(&tokio::time::timeout(SHARES_WAIT, read).await.ok()??).ok()
    }

    /// Books the records and renews the reservations, for as long as the proxy runs.
    pub async fn keep_up(self: Arc<Self>) {
        let mut tasks = tokio::task::JoinSet::new();
        tasks.spawn(self.ledger.clone().keep_up());
        self.limits.keep_up().await;
    }

    /// Flushes everything before the process exits. Returns the records that could not be written anywhere.
    pub async fn close(&self) -> Option<LostRecords> {
        let lost = self.ledger.close().await;
        self.spans.iter().for_each(|spans| blocking(|| spans.finish()));
        lost
    }
}

/// Logs a record when it is dropped. It is moved into a task, so that logging happens after the reply has been sent.
struct LogLine(RoundTrip, LogFormat);

impl Drop for LogLine {
    fn drop(&mut self) {
        let Self(trip, format) = self;
        match format {
            LogFormat::Text => tracing::info!("{trip}"),
            LogFormat::Json => tracing::info!(
                id = trip.id,
                client = trip.client,
                team = trip.team,
                project = trip.project,
                tag = trip.tag,
                harness = trip.harness,
                session = trip.session,
                conversation = trip.conversation,
                kind = trip.kind.map(<&str>::from),
                upstream = trip.upstream,
                billing = trip.billing.map(<&str>::from),
                model = trip.model,
                purpose = <&str>::from(trip.purpose),
                status = trip.status,
                outcome = <&str>::from(trip.outcome),
                request_id = trip.request_id,
                input_tokens = trip.usage.input,
                cache_read_tokens = trip.usage.cache_read,
                cache_write_tokens = trip.usage.cache_write,
                output_tokens = trip.usage.output,
                received_tokens = trip.received,
                cost_usd = trip.cost.map(|cost| cost.usd()),
                estimated = trip.cost_is_estimated(),
                cut = trip.cut.map(|cut| <&str>::from(cut.reason)),
                inherited_cut = trip.inherited_cut,
                miss = trip.miss.map(|miss| <&str>::from(miss.reason)),
                latency_ms = trip.latency_ms,
                "{trip}"
            ),
        }
    }
}
