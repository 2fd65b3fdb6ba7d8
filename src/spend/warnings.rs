//! Implements `--notify`: posts to a webhook when an account nears its limit, and when the limit first refuses a
//! request.
//!
//! A replica claims a warning in the store before posting it, so that each is posted once. It releases the claim only
//! if the webhook certainly did not receive the warning. No request waits for any of this.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pleat_wire::JSON_TYPE;
use pleat_wire::cache::{self, Cache};
use serde_json::json;
use tokio::sync::Notify;

use super::{BudgetStatus, Ledger};
use crate::calendar::Zone;
use crate::runtime::{blocking, now};
use crate::store;
use crate::upstream::{client_builder, describe};

const MAX_REMEMBERED: u64 = 50_000;
/// The most warnings that can be queued. Any more are raised again when their account is next seen.
const MAX_WAITING: usize = 1000;
const ANSWER_WAIT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_mins(1);
/// A warning that has waited this long is dropped, because its figures are stale.
const LIFETIME: Duration = Duration::from_hours(1);

pub(super) struct Warnings {
    ledger: Arc<Ledger>,
    /// The warnings that are queued here or that some replica has posted.
    known: Cache<(String, LimitEvent), ()>,
    waiting: Mutex<VecDeque<Warning>>,
    arrived: Notify,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(super) enum LimitEvent {
    NearLimit,
    Refused,
}

struct Warning {
    event: LimitEvent,
    budget: BudgetStatus,
    made: Instant,
}

impl Warnings {
    pub fn new(ledger: Arc<Ledger>) -> Self {
        Self { ledger, known: cache::of_count(MAX_REMEMBERED), waiting: Mutex::default(), arrived: Notify::new() }
    }

    /// Queues a warning if the account is near its limit.
    pub fn observe(&self, budget: &BudgetStatus) {
        if budget.is_near_limit() && budget.spent.0 > 0 {
            self.add(LimitEvent::NearLimit, budget);
        }
    }

    pub fn add(&self, event: LimitEvent, budget: &BudgetStatus) {
        if self.ledger.config().webhook.is_none() {
            return;
        }
        let mut waiting = self.waiting.lock();
        if waiting.len() < MAX_WAITING && self.known.entry((budget.account.key.clone(), event)).or_default().is_fresh()
        {
            waiting.push_back(Warning { event, budget: budget.clone(), made: Instant::now() });
            self.arrived.notify_one();
        }
    }

    /// Posts the warnings, for as long as the proxy runs.
    pub async fn keep_up(&self) {
        let mut pause = FIRST_PAUSE;
        loop {
            let next = self.waiting.lock().pop_front();
            let Some(warning) = next else {
                self.arrived.notified().await;
                continue;
            };
            if warning.made.elapsed() > LIFETIME {
                self.known.invalidate(&(warning.budget.account.key, warning.event));
            } else if self.deliver(&warning, pause == FIRST_PAUSE).await.unwrap_or(false) {
                pause = FIRST_PAUSE;
            } else {
                self.waiting.lock().push_back(warning);
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(MAX_PAUSE);
            }
        }
    }

    /// Tries to post a warning. Returns false if it should be tried again.
    async fn deliver(&self, warning: &Warning, logs_failure: bool) -> store::Result<bool> {
        let (config, store) = (self.ledger.config(), self.ledger.store());
        let Some(webhook) = config.webhook.clone() else { return Ok(true) };
        let row = [warning.budget.account.key.as_str().into(), <&str>::from(warning.event).into(), now().into()];
        let claim = "INSERT INTO warnings VALUES ($1, $2, $3) ON CONFLICT DO NOTHING RETURNING at";
        if store.connect().await?.execute(claim, &row).await? == 0 {
            return Ok(true);
        }
        let cause = match post(webhook, warning.json(&config.zone)).await {
            Ok(status) if status.is_success() => return Ok(true),
            Ok(status) => format!("it answered {status}"),
            Err(error) if error.is_connect() || error.is_builder() => describe(error),
            Err(error) => {
                let (cause, text) = (describe(error), warning.text(&config.zone));
                tracing::warn!(
                    "the webhook of --notify did not answer ({cause}), so this warning may not have arrived: {text}"
                );
                return Ok(true);
            }
        };
        if logs_failure {
            tracing::warn!("the webhook of --notify did not accept a warning, so pleat will try again: {cause}");
        }
        store.connect().await?.execute("DELETE FROM warnings WHERE account = $1 AND event = $2", &row[..2]).await?;
        Ok(false)
    }
}

impl Warning {
    fn text(&self, zone: &Zone) -> String {
        let budget = &self.budget;
        let (name, spent, reset) = (budget.name(), budget.amount_text(budget.spent), budget.on_reset(zone));
        let session = budget.account.session.as_ref().map(|name| format!(" in the session {}", name.escape_debug()));
        let session = session.unwrap_or_default();
        match self.event {
            LimitEvent::NearLimit => {
                let percent = (budget.used() * 100.0).floor();
                format!("pleat: {percent}% of {name} is used{session} ({spent} spent); {reset}.")
            }
            LimitEvent::Refused => {
                format!("pleat: {name} is used up{session} ({spent} spent), so requests are refused; {reset}.")
            }
        }
    }

    /// The webhook's body. Slack shows `text` and ignores `pleat`. Three characters are escaped so that a name cannot
    /// become a link or a mention.
    fn json(&self, zone: &Zone) -> String {
        let text = self.text(zone).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let mut figures = json!(self.budget.figures(zone));
        figures["event"] = <&str>::from(self.event).into();
        json!({"text": text, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false, "pleat": figures})
            .to_string()
    }
}

/// Posts on a new connection. Warnings are rare, so a pooled connection could have gone stale and would lose one.
async fn post(webhook: reqwest::Url, body: String) -> reqwest::Result<http::StatusCode> {
    let mut builder = client_builder().connect_timeout(ANSWER_WAIT / 2).redirect(reqwest::redirect::Policy::none());
    if webhook.scheme() == "http" {
        // Plain HTTP must work on a machine that has no root certificates.
        builder = builder.tls_certs_only([]);
    }
    let request = blocking(|| builder.timeout(ANSWER_WAIT).build())?.post(webhook);
    Ok(request.header(http::header::CONTENT_TYPE, JSON_TYPE).body(body).send().await?.status())
}
