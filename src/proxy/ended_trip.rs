//! Records a round-trip that has ended: in the engine, the ledger, the metrics and the log.

use std::sync::Arc;

use super::Proxy;
use super::trip::Errand;
use crate::config::Client;
use crate::engine::{Outgoing, Settlement};
use crate::runtime::{now, survive};
use crate::spend::{Bill, JournalLine, Reservation, RoundTrip, Totals};
use crate::wire::{Refusal, Reply, Usage};

pub struct EndedTrip {
    /// Still without its sizes and its money.
    pub record: RoundTrip,
    pub errand: Errand,
    pub outgoing: Outgoing,
    /// It came too late for a retry, but the harness's own retry can profit.
    pub late_refusal: Option<Refusal>,
    /// `None` if the provider did not take the request.
    pub reply: Option<Reply>,
    pub wasted: Vec<Usage>,
    pub client: Arc<Client>,
    pub _reservation: Option<Reservation>,
}

impl EndedTrip {
    /// The record is in the journal before this first waits, so cancelling it loses none.
    pub async fn record(self, proxy: &Proxy) {
        let Self { mut record, errand, outgoing, late_refusal, reply, wasted, client, _reservation } = self;
        let facts = errand.facts().cloned();
        let (settlement, prompt, model) = match errand {
            Errand::Compacted(mut compaction) => {
                if let Some(refusal) = late_refusal {
                    survive(|| compaction.take_refusal(refusal, &outgoing));
                }
                record.cut = compaction.made();
                let model = compaction.situation().context.model.clone();
                let settlement = survive(|| compaction.observe(&outgoing, reply.as_ref())).unwrap_or_default();
                let prompt = settlement.sections.total();
                (settlement, prompt, Some(model))
            }
            Errand::Unread(_) => (Settlement::default(), 0, None),
            Errand::Own(own) => (Settlement { window: own.facts.window(), ..Settlement::default() }, own.prompt, None),
        };
        let bill =
            Bill { reply: reply.as_ref(), wasted: &wasted, facts: facts.as_ref(), prompt, settlement: &settlement };
        let tools = bill.fill_in(&mut record);
        proxy.metrics.record(&record);
        {
            let (totals, sections) = &mut *proxy.tally.lock();
            *totals += Totals::of(&record);
            *sections += record.sections;
        }
        let line = LogLine(record.clone());
        tokio::spawn(async move { drop(line) });
        let accounts = client.account_keys(&record);
        proxy.ledger.append(JournalLine { trip: record, state: settlement.state, tools, accounts });
        if let Some(model) = model.filter(|model| model.has_news()) {
            let _ = proxy.ledger.store().sync_model(&model, now()).await;
        }
    }
}

/// Writes a record to the log when its task ends or is dropped, and so after the reply has gone out.
struct LogLine(RoundTrip);

impl Drop for LogLine {
    fn drop(&mut self) {
        tracing::info!("{}", self.0);
    }
}
