//! pleat's own errors, which reach a client in the shape of its API.

use http::{HeaderValue, Response, StatusCode, header};

use super::body::{self, Body};
use crate::config::LogFormat;
use crate::spend::Denial;
use crate::wire::Api;

pub struct Rejection {
    pub status: StatusCode,
    /// One of a fixed set, as it is also a metric's label.
    pub code: &'static str,
    pub message: String,
    /// Whose budget stands in the way.
    client: Option<String>,
}

impl Rejection {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), client: None }
    }

    pub fn log(&self, format: LogFormat) {
        let (status, message) = (self.status.as_u16(), &self.message);
        match format {
            LogFormat::Text => tracing::warn!("answered {status}: {message}"),
            LogFormat::Json => {
                tracing::warn!(status, reason = self.code, client = self.client, "answered {status}: {message}")
            }
        }
    }

    pub fn into_response(self, api: Api) -> Response<Body> {
        let json = api.dialect().error(self.status.as_u16(), self.code, &format!("pleat: {}", self.message));
        let mut response = body::response(self.status, "application/json", json);
        let hint = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
            StatusCode::PAYMENT_REQUIRED => Some((header::HeaderName::from_static("x-should-retry"), "false")),
            StatusCode::UNAUTHORIZED if self.code == "admin_token" => {
                Some((header::WWW_AUTHENTICATE, "Basic realm=\"pleat\""))
            }
            _ => None,
        };
        response.headers_mut().extend(hint.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

/// Every harness and SDK retries 503, and none retries 402.
impl From<Denial> for Rejection {
    fn from(denial: Denial) -> Self {
        let status = if denial.is_passing() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::PAYMENT_REQUIRED };
        let client = match &denial {
            Denial::BudgetExceeded { client, .. } | Denial::BudgetReserved { client, .. } => Some(client.clone()),
            _ => None,
        };
        Self { client, ..Self::new(status, (&denial).into(), denial.to_string()) }
    }
}
