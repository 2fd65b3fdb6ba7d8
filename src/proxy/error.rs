//! pleat's own errors, which reach a client in the shape of its API.

use http::{HeaderValue, Response, StatusCode};

use super::body::{self, Body};
use super::limit_headers;
use crate::config::LogFormat;
use crate::notes::Notes;
use crate::spend::{Accounting, BudgetStatus, Denial};
use pleat_wire::{Api, socket};

pub struct Rejection {
    pub status: StatusCode,
    /// One of a fixed set of codes, because it is also a metric's label.
    pub code: &'static str,
    pub message: String,
    /// The client who called, if that is known.
    client: Option<String>,
    /// A description of a caller who failed to authenticate. It goes only to the log.
    caller: Option<String>,
    /// The spending limit that caused the rejection.
    budget: Option<Box<BudgetStatus>>,
}

impl Rejection {
    pub const NEEDS_ADMIN_TOKEN: &str = "admin_token";
    pub const NO_ANSWER: &str = "upstream_unreachable";
    pub const TIMEOUT: &str = "upstream_timeout";

    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), client: None, caller: None, budget: None }
    }

    pub fn with_client(self, name: &str) -> Self {
        Self { client: Some(name.to_owned()), ..self }
    }

    /// Counts the rejection as a denial in the ledger. An upstream's failure is not one, because it is recorded as a
    /// round-trip.
    pub fn count_as_denial(&self, accounting: &Accounting) {
        if !self.is_upstream_failure() && !self.is_routine() {
            accounting.ledger.count_denial(self.client.as_deref().unwrap_or_default(), self.code, &self.message);
        }
    }

    pub fn store_down(error: anyhow::Error) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "store_down", format!("cannot read the ledger: {error:#}"))
    }

    pub fn is_upstream_failure(&self) -> bool {
        matches!(self.code, Self::NO_ANSWER | Self::TIMEOUT)
    }

    /// Whether this only tells the client to retry in another way, which clients do automatically.
    fn is_routine(&self) -> bool {
        self.status == StatusCode::UPGRADE_REQUIRED || self.code == socket::UNKNOWN_HISTORY
    }

    pub fn with_caller(self, caller: String) -> Self {
        Self { caller: Some(caller), ..self }
    }

    /// Reports the rejection in the log, the metrics and the tally. `pleat run` hides the log, so a 401 is also added
    /// to the notes of its closing summary.
    pub fn report(&self, accounting: &Accounting, notes_of_run: Option<&Notes>) {
        if self.status != StatusCode::NOT_FOUND && !self.is_routine() {
            self.log(accounting.config().log_format);
        }
        if let (StatusCode::UNAUTHORIZED, Some(notes)) = (self.status, notes_of_run) {
            notes.remember(format!("a request got 401, because {}", self.message));
        }
        if self.status == StatusCode::PAYMENT_REQUIRED {
            accounting.tally.send_modify(|tally| tally.add_denial(&self.message));
        }
        accounting.metrics.count_rejection(self.code);
    }

    fn log(&self, format: LogFormat) {
        let Self { code, message, client, caller, .. } = self;
        let status = self.status.as_u16();
        let to_whom = caller.as_ref().map(|caller| format!(" to {caller}")).unwrap_or_default();
        match format {
            LogFormat::Text => tracing::warn!("answered {status}{to_whom}: {message}"),
            LogFormat::Json => {
                tracing::warn!(status, reason = code, client, caller, "answered {status}{to_whom}: {message}")
            }
        }
    }

    fn json(&self, api: Api) -> String {
        api.dialect().error(self.status.as_u16(), self.code, &format!("pleat: {}", self.message))
    }

    /// Renders the rejection for a WebSocket. `lane` is the request's `stream_id`, if it has one.
    pub fn as_frame(&self, lane: Option<&str>) -> String {
        socket::error_frame(self.status, &self.json(Api::Responses), lane)
    }

    pub fn into_response(self, api: Api) -> Response<Body> {
        let mut response = body::response(self.status, "application/json", self.json(api));
        let mut add = |name, value| response.headers_mut().insert(name, HeaderValue::from_static(value));
        match self.status {
            StatusCode::SERVICE_UNAVAILABLE => add("retry-after", "1"),
            StatusCode::UNAUTHORIZED | StatusCode::PAYMENT_REQUIRED | StatusCode::FORBIDDEN => {
                add("x-should-retry", "false")
            }
            _ => None,
        };
        if self.code == Self::NEEDS_ADMIN_TOKEN {
            add("www-authenticate", "Basic realm=\"pleat\"");
        }
        self.budget.inspect(|budget| limit_headers::add(budget, response.headers_mut()));
        response
    }
}

/// A temporary denial is a 503, which every harness and SDK retries. Any other is a 402, which none retries.
impl From<Denial> for Rejection {
    fn from(denial: Denial) -> Self {
        let status = if denial.is_temporary() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::PAYMENT_REQUIRED };
        let budget = denial.budget().cloned().map(Box::new);
        Self { budget, ..Self::new(status, (&denial).into(), denial.to_string()) }
    }
}
