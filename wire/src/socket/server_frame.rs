//! Classifies the frames that a provider sends on a socket, as far as is needed to track the history. The dialect reads
//! the rest.

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde_json::json;

use super::UNKNOWN_HISTORY;
use crate::json::{Cursor, Json};
use crate::label;

/// The frame in which one pleat passes the pleat before it the headers that it would have sent with an HTTP reply.
const HEAD: &str = "pleat.head";
const MAX_HEADERS: usize = 64;

pub enum ServerFrame<'a> {
    /// A response has begun. This holds the response.
    Created(Json<'a>),
    /// An item of the output is complete.
    Item(Json<'a>),
    /// The response has ended, and the provider keeps it for the next request. This holds the response.
    Ended(Json<'a>),
    /// The response has failed, or the request was refused with this status.
    Failed {
        status: Option<StatusCode>,
        /// The response. It is missing in a frame of type `error`, which does not say which request it answers.
        response: Json<'a>,
        is_history_unknown: bool,
    },
    /// Rate limits, converted to the headers that an HTTP reply would have.
    RateLimits(HeaderMap),
    /// Headers from another pleat, which are not passed to the client.
    Head(HeaderMap),
    /// A frame about the socket or the account, which belongs to no response.
    Aside,
    Other,
}

impl<'a> ServerFrame<'a> {
    pub fn read(frame: &'a [u8]) -> Self {
        let event = Json::new(frame);
        match &*kind_of(frame).text() {
            "response.created" => Self::Created(event.get("response")),
            "response.output_item.done" => Self::Item(event.get("item")),
            "response.completed" | "response.incomplete" => Self::Ended(event.get("response")),
            "response.failed" | "response.cancelled" => {
                Self::Failed { status: None, response: event.get("response"), is_history_unknown: false }
            }
            "codex.rate_limits" => Self::RateLimits(rate_limit_headers(event)),
            HEAD => Self::Head(headers_in(event.get("headers"))),
            kind if kind.starts_with("response.") && !kind.starts_with("response.steer.") => Self::Other,
            kind if kind == "error" || (kind.is_empty() && event.get("error").is_present()) => {
                let status = event.get("status").or(event.get("status_code")).count().filter(|&status| status >= 400);
                Self::Failed {
                    status: status.and_then(|status| StatusCode::from_u16(status.try_into().ok()?).ok()),
                    response: Json::default(),
                    is_history_unknown: event.get("error").or(event).get("code").text() == UNKNOWN_HISTORY,
                }
            }
            _ => Self::Aside,
        }
    }

    pub fn is_last(&self) -> bool {
        matches!(self, Self::Ended(_) | Self::Failed { .. })
    }
}

/// The frame's type. It usually comes first, which saves parsing the many delta frames twice.
fn kind_of(frame: &[u8]) -> Json<'_> {
    let mut cursor = Cursor::new(frame, 0);
    let is_first = cursor.eat(b'{') && cursor.key().is_ok_and(|key| key.bytes == b"\"type\"");
    if is_first { cursor.value().unwrap_or_default() } else { Json::new(frame).get("type") }
}

pub fn lane_of(frame: &[u8]) -> Option<String> {
    Some(Json::new(frame).get("stream_id")).filter(|lane| lane.is_present()).map(|lane| label(&lane.text()))
}

/// Builds the frame for one of pleat's own errors. `body` is what it would have sent over HTTP.
pub fn error_frame(status: StatusCode, body: &str, lane: Option<&str>) -> String {
    let error = Json::new(body.as_bytes()).get("error").to_value();
    let mut frame = json!({"type": "error", "status": status.as_u16(), "error": error});
    if let Some(lane) = lane {
        frame["stream_id"] = lane.into();
    }
    frame.to_string()
}

pub fn head_frame(headers: &HeaderMap, lane: Option<&str>) -> String {
    let own = headers.iter().filter(|(name, _)| name.as_str().starts_with("x-pleat-"));
    let own: serde_json::Value = own.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?))).collect();
    json!({"type": HEAD, "headers": own, "stream_id": lane}).to_string()
}

fn headers_in(object: Json<'_>) -> HeaderMap {
    let fields = object.object().fields.into_iter().take(MAX_HEADERS);
    fields.filter_map(|field| Some((field.name.parse().ok()?, field.value.text().parse().ok()?))).collect()
}

fn rate_limit_headers(event: Json<'_>) -> HeaderMap {
    let limit = event.get("metered_limit_name").or(event.get("limit_name")).text().replace('_', "-");
    let limit = if limit.is_empty() { "codex" } else { &limit };
    let mut headers = HeaderMap::new();
    for rank in ["primary", "secondary"] {
        let window = event.get("rate_limits").get(rank).object();
        headers.extend(["used_percent", "window_minutes", "reset_at"].into_iter().filter_map(|field| {
            let name = HeaderName::try_from(format!("x-{limit}-{rank}-{}", field.replace('_', "-"))).ok()?;
            Some((name, HeaderValue::try_from(window.get(field).number()?.to_string()).ok()?))
        }));
    }
    headers
}
