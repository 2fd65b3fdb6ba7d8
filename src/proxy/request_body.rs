//! Reads a client's body, within the limits on its size and on the bytes in flight.

use std::convert::Infallible;
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use pleat_wire::encoding::{MAX_BODY, decoder, encoding};
use pleat_wire::has_type;
use pleat_wire::prompt::KnownPrefix;

use super::error::Rejection;
use super::headers::text;
use crate::config::Config;
use crate::runtime::blocking;

/// The most memory that is allocated on the strength of a `Content-Length` alone.
const MAX_PREALLOCATION: usize = 8 << 20;
/// While a body is decompressed, it is charged against the bytes in flight in steps of this size.
const EXPANSION_STEP: u64 = 256 << 10;
const DISCARD_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct BodyReader {
    bytes_in_flight: Arc<AtomicU64>,
}

pub struct ReceivedBody {
    pub wire: Bytes,
    /// `None` if the encoding is unknown or damaged.
    pub decoded: Option<Bytes>,
    /// On a socket: the earlier history from which this body was assembled.
    pub known_prefix: Option<KnownPrefix>,
    _share: MemoryShare,
}

/// A request's share of the bytes in flight. It is released when dropped.
pub struct MemoryShare {
    all: Arc<AtomicU64>,
    pub own: u64,
}

impl BodyReader {
    pub async fn read(
        &self,
        config: &Config,
        headers: &HeaderMap,
        mut incoming: Incoming,
    ) -> Result<ReceivedBody, Rejection> {
        let mut share = self.empty_share();
        let wire = collect(config, &mut incoming, &mut share).await.inspect_err(|_| discard(incoming))?;
        let decoded = match encoding(headers) {
            None => Some(wire.clone()),
            Some(name) => blocking(|| expand(config, name, &wire, &mut share))?,
        };
        ReceivedBody::new(wire, decoded, share)
    }

    /// Wraps a body that did not arrive over HTTP, and charges it against the bytes in flight.
    pub fn hold(&self, config: &Config, body: Bytes) -> Result<ReceivedBody, Rejection> {
        let mut share = self.empty_share();
        share.grow_to(config, body.len())?;
        ReceivedBody::new(body.clone(), Some(body), share)
    }

    pub fn empty_share(&self) -> MemoryShare {
        MemoryShare { all: self.bytes_in_flight.clone(), own: 0 }
    }
}

impl ReceivedBody {
    /// Returns the name and value of each field, if the body is a form.
    pub async fn form_fields(&self, headers: &HeaderMap) -> Result<Vec<(String, String)>, Rejection> {
        let body = self.decoded.clone().unwrap_or_default();
        // `curl` sends JSON with this content type by default, so callers also try the body as JSON.
        if has_type(headers, "application/x-www-form-urlencoded") {
            return Ok(form_urlencoded::parse(&body).into_owned().collect());
        }
        let read = async {
            let mut fields = Vec::new();
            if has_type(headers, "multipart/") {
                let chunks = futures_util::stream::iter([Ok::<_, Infallible>(body)]);
                let mut form = multer::Multipart::new(chunks, multer::parse_boundary(text(headers, "content-type"))?);
                while let Some(field) = form.next_field().await? {
                    fields.push((field.name().unwrap_or_default().to_owned(), field.text().await?));
                }
            }
            Ok(fields)
        };
        read.await.map_err(|error: multer::Error| {
            Rejection::new(
                StatusCode::BAD_REQUEST,
                "unreadable_body",
                format!("the request's form is damaged: {error}"),
            )
        })
    }

    fn new(wire: Bytes, decoded: Option<Bytes>, share: MemoryShare) -> Result<Self, Rejection> {
        let length = decoded.as_ref().map_or(0, Bytes::len);
        if length > MAX_BODY {
            return Err(too_large());
        }
        if length > MAX_BODY / 4 * 3 {
            tracing::warn!(
                "a harness's history has grown to {} MiB, and will be refused above {} MiB; compact or clear it in the \
                 harness",
                length >> 20,
                MAX_BODY >> 20
            );
        }
        Ok(Self { wire, decoded, known_prefix: None, _share: share })
    }
}

/// Wraps a small body that pleat wrote itself. It does not count against the bytes in flight.
impl From<Bytes> for ReceivedBody {
    fn from(body: Bytes) -> Self {
        Self {
            wire: body.clone(),
            decoded: Some(body),
            known_prefix: None,
            _share: BodyReader::default().empty_share(),
        }
    }
}

async fn collect(config: &Config, incoming: &mut Incoming, share: &mut MemoryShare) -> Result<Bytes, Rejection> {
    let announced = usize::try_from(incoming.size_hint().lower()).unwrap_or(usize::MAX);
    let mut body = Vec::with_capacity(size_class(announced.min(MAX_PREALLOCATION)));
    let timeout = config.client_timeout;
    while announced.max(body.len()) <= MAX_BODY {
        let frame = tokio::time::timeout(timeout, incoming.frame()).await.map_err(|_| {
            Rejection::new(
                StatusCode::REQUEST_TIMEOUT,
                "client_timeout",
                format!("the request's body stalled for {timeout:?}"),
            )
        })?;
        let Some(frame) = frame else { return Ok(body.into()) };
        let frame = frame
            .map_err(|_| Rejection::new(StatusCode::BAD_REQUEST, "broken_request", "the request's body broke off"))?;
        let chunk = frame.data_ref().map_or(&[][..], |chunk| chunk);
        share.grow_to(config, body.len() + chunk.len())?;
        body.extend_from_slice(chunk);
    }
    Err(too_large())
}

/// Decompresses a body. `None` if the encoding is unknown or damaged.
fn expand(config: &Config, encoding: &str, wire: &[u8], share: &mut MemoryShare) -> Result<Option<Bytes>, Rejection> {
    let Some(mut decoder) = decoder(encoding, wire) else { return Ok(None) };
    let mut decoded = Vec::new();
    loop {
        match decoder.by_ref().take(EXPANSION_STEP).read_to_end(&mut decoded) {
            Ok(0) => return Ok(Some(decoded.into())),
            Ok(_) => share.grow_to(config, decoded.len())?,
            Err(_) => return Ok(None),
        }
    }
}

/// Rounds a size up. Each request of a conversation is a little longer than the previous one, and can then reuse the
/// memory that it freed.
fn size_class(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(1))
}

/// Reads and drops the rest of a rejected body. Many clients read no response until they have sent everything, and
/// would otherwise see only a reset connection.
pub fn discard(mut incoming: Incoming) {
    if !incoming.is_end_stream() {
        tokio::spawn(tokio::time::timeout(
            DISCARD_FOR,
            async move { while let Some(Ok(_)) = incoming.frame().await {} },
        ));
    }
}

pub fn too_large() -> Rejection {
    let message = format!(
        "the request's body is over {} MiB when decompressed. pleat's cuts cannot help, because the harness sends its \
         whole history with every image each time; compact or clear the conversation in the harness, or attach less",
        MAX_BODY >> 20
    );
    Rejection::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
}

impl MemoryShare {
    pub fn grow_to(&mut self, config: &Config, bytes: usize) -> Result<(), Rejection> {
        let more = (bytes as u64).saturating_sub(self.own);
        self.own += more;
        let all = self.all.fetch_add(more, Relaxed) + more;
        if all <= config.in_flight_bytes {
            return Ok(());
        }
        if self.own > config.in_flight_bytes {
            let message = format!(
                "the request's body is over {} MiB when decompressed, which is the limit for all requests in flight \
                 together; raise --in-flight-mib",
                config.in_flight_bytes >> 20
            );
            return Err(Rejection::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message));
        }
        let message = "the requests in flight have reached pleat's memory limit; try again, or raise --in-flight-mib";
        Err(Rejection::new(StatusCode::SERVICE_UNAVAILABLE, "overloaded", message))
    }
}

impl Drop for MemoryShare {
    fn drop(&mut self) {
        self.all.fetch_sub(self.own, Relaxed);
    }
}
