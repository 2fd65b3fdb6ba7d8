//! Sends one request over a socket. It turns a body into a frame, and the response's frames into something that looks
//! like an HTTP reply, so that all other code is the same for both transports.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, Peekable, StreamExt};
use http::{HeaderMap, HeaderValue, StatusCode, header};
use parking_lot::Mutex;
use pleat_engine::RequestState;
use pleat_wire::JSON_TYPE;
use pleat_wire::socket::{FRAME_END, MEDIA_TYPE, ServerFrame, SocketHistory};
use tokio::sync::{mpsc, oneshot};

use super::call::{BodyAuthor, Call};
use super::error::Rejection;
use super::socket_ends::{SocketEnds, message};

/// How long to hold an error that may be about another frame, to see whether the response continues anyway.
const STRAY_ERROR_WAIT: Duration = Duration::from_secs(2);

/// The state that a lane shares with its open request. The request can outlive the lane briefly, to wait for the usage.
pub struct LaneState {
    pub ends: Arc<SocketEnds>,
    pub history: Mutex<SocketHistory>,
    /// The provider's frames in this lane.
    events: tokio::sync::Mutex<Peekable<BoxStream<'static, Bytes>>>,
    /// An error may be on its way that is not about the open request.
    may_get_stray_error: AtomicBool,
}

pub struct SocketTurn {
    lane: Arc<LaneState>,
    /// The first frame of a response that the provider began by itself.
    first_frame: Option<Bytes>,
    /// Dropped once the request has been sent. The client's later frames wait for that, so that they stay in order.
    unsent: Mutex<Option<oneshot::Sender<()>>>,
}

impl SocketTurn {
    pub fn of_request(lane: Arc<LaneState>, unsent: oneshot::Sender<()>) -> Self {
        Self { lane, first_frame: None, unsent: Mutex::new(Some(unsent)) }
    }

    pub fn under_way(lane: Arc<LaneState>, first_frame: Bytes) -> Self {
        Self { lane, first_frame: Some(first_frame), unsent: Mutex::default() }
    }

    pub fn is_under_way(&self) -> bool {
        self.first_frame.is_some()
    }

    /// Makes one attempt, as [`Call::post`] does.
    pub async fn send(
        &self,
        call: &Call,
        pieces: &[Bytes],
        author: BodyAuthor,
        request: Option<&RequestState>,
    ) -> Result<reqwest::Response, Rejection> {
        let mut headers = HeaderMap::new();
        let ask = async {
            if let Some(first) = &self.first_frame {
                return Some(first.clone());
            }
            let first = self.ask(pieces, author, request, &mut headers).await?;
            let frame = ServerFrame::read(&first);
            if matches!(frame, ServerFrame::Failed { is_history_unknown: true, .. })
                && self.lane.history.lock().is_following()
            {
                // The provider has lost the history but pleat still has it, so send it again in full.
                self.lane.history.lock().observe(&frame);
                return self.ask(pieces, author, request, &mut headers).await;
            }
            Some(first)
        };
        let first = tokio::time::timeout(call.settings.config.idle_timeout, ask).await.map_err(|_| call.silence())?;
        let first = first.ok_or_else(|| call.no_answer("it closed the socket"))?;
        headers.extend(std::mem::take(&mut *self.lane.ends.rate_limits.lock()));
        let (status, media_type, body) = match ServerFrame::read(&first) {
            frame @ ServerFrame::Failed { status: Some(status), .. } => {
                self.lane.history.lock().observe(&frame);
                (status, JSON_TYPE, first.clone().into())
            }
            _ => (StatusCode::OK, MEDIA_TYPE, self.lane.clone().response_from(first)),
        };
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
        let mut reply = http::Response::<reqwest::Body>::new(body);
        (*reply.status_mut(), *reply.headers_mut()) = (status, headers);
        Ok(reply.into())
    }

    /// Sends the request, and returns the first frame of its response. Earlier frames are relayed to the client or
    /// added to `headers`.
    async fn ask(
        &self,
        pieces: &[Bytes],
        author: BodyAuthor,
        request: Option<&RequestState>,
        headers: &mut HeaderMap,
    ) -> Option<Bytes> {
        // The next pleat must not cut again: it would mistake this cut's notes for the user's own words.
        let for_pleat = if author == BodyAuthor::Shortened { r#"{"x-pleat-trigger":"off"}"# } else { "{}" };
        let frame = self.lane.history.lock().frame(
            Some(pieces).filter(|_| author != BodyAuthor::Client),
            request.map(|request| (&*request.received, &*request.sent)),
            self.lane.ends.is_upstream_pleat.then_some(for_pleat),
        );
        self.lane.ends.upstream.send([message(frame)]).await.ok()?;
        let is_retry = self.unsent.lock().take().is_none();
        loop {
            let frame = self.lane.next_event().await?;
            match ServerFrame::read(&frame) {
                ServerFrame::Head(own) => headers.extend(own),
                aside @ (ServerFrame::RateLimits(_) | ServerFrame::Aside) => {
                    self.lane.observe(aside);
                    // An error can be ignored here, because the socket's reader notices a client that has left.
                    let _ = self.lane.ends.client.send([message(frame)]).await;
                }
                event => {
                    let is_second_end = self.lane.history.lock().is_second_end(&event);
                    if !is_second_end && !self.lane.is_stray_error(&event).await {
                        return Some(frame);
                    }
                    // During a retry, such a frame belongs to the refusal that was hidden from the client.
                    if !is_retry {
                        let _ = self.lane.ends.client.send([message(frame)]).await;
                    }
                }
            }
        }
    }
}

impl LaneState {
    pub fn new(ends: Arc<SocketEnds>, mut events: mpsc::Receiver<Bytes>) -> Self {
        let events = stream::poll_fn(move |context| events.poll_recv(context)).boxed().peekable().into();
        Self { ends, history: Mutex::default(), events, may_get_stray_error: false.into() }
    }

    /// Notes that the provider was sent a frame other than a request, which it may answer with an error at any time.
    pub fn expect_stray_error(&self) {
        self.may_get_stray_error.store(true, Relaxed);
    }

    /// Whether an error is about another frame and not the open request. Errors do not say what they answer. Mistaking
    /// one for a refusal while the response continues would start a retry that is billed too, and the client would get
    /// both responses.
    async fn is_stray_error(&self, frame: &ServerFrame<'_>) -> bool {
        let is_error =
            |it: &ServerFrame<'_>| matches!(it, ServerFrame::Failed { response, .. } if !response.is_present());
        if !is_error(frame) || !self.may_get_stray_error.load(Relaxed) {
            return false;
        }
        let mut events = self.events.lock().await;
        let next = tokio::time::timeout(STRAY_ERROR_WAIT, Pin::new(&mut *events).peek()).await.ok().flatten();
        let continues = next.is_some_and(|next| match ServerFrame::read(next) {
            ServerFrame::RateLimits(_) | ServerFrame::Aside => false,
            failure @ ServerFrame::Failed { .. } => is_error(&failure),
            _ => true,
        });
        self.may_get_stray_error.store(continues, Relaxed);
        continues
    }

    /// Returns the provider's next frame, or `None` once it has closed the socket.
    pub async fn next_event(&self) -> Option<Bytes> {
        self.events.lock().await.next().await
    }

    pub fn observe(&self, frame: ServerFrame<'_>) {
        match frame {
            ServerFrame::RateLimits(windows) => self.ends.rate_limits.lock().extend(windows),
            frame => {
                if matches!(frame, ServerFrame::Failed { response, .. } if response.is_present()) {
                    self.expect_stray_error();
                }
                self.history.lock().observe(&frame);
            }
        }
    }

    async fn next_of_response(&self) -> Option<Bytes> {
        loop {
            let frame = self.next_event().await?;
            if !self.may_get_stray_error.load(Relaxed) || !self.is_stray_error(&ServerFrame::read(&frame)).await {
                return Some(frame);
            }
            let _ = self.ends.client.send([message(frame)]).await;
        }
    }

    /// Streams the frames from `first` to the end of its response as one body.
    fn response_from(self: Arc<Self>, first: Bytes) -> reqwest::Body {
        let frames = stream::try_unfold(Some((self, Some(first))), |state| async move {
            let Some((lane, first)) = state else { return Ok(None) };
            let frame = match first {
                Some(first) => first,
                None => lane.next_of_response().await.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?,
            };
            let event = ServerFrame::read(&frame);
            let is_last = event.is_last();
            lane.observe(event);
            io::Result::Ok(Some(([&frame[..], &[FRAME_END]].concat(), (!is_last).then_some((lane, None)))))
        });
        reqwest::Body::wrap_stream(frames)
    }
}
