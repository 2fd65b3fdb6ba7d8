//! One lane of a socket: the requests with one `stream_id`. It serves them one at a time, each as a round-trip, and
//! relays in order whatever the provider sends between them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, Response, StatusCode, request};
use http_body_util::BodyExt;
use pleat_wire::Api;
use pleat_wire::hints::RequestKind;
use pleat_wire::socket::{CreateFrame, FRAME_END, ServerFrame, UNKNOWN_HISTORY, UnknownHistory, head_frame};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::admission::Admission;
use super::body::Body;
use super::call::Call;
use super::error::Rejection;
use super::exchange::Exchange;
use super::peer::Peer;
use super::request_body::MemoryShare;
use super::socket_ends::{Disconnected, SocketEnds, message};
use super::socket_turn::{LaneState, SocketTurn};

/// The state that all lanes of a socket share.
pub struct SocketContext<'a> {
    pub admission: Admission<'a>,
    pub exchange: &'a Exchange,
    pub peer: &'a Peer,
    /// The method, URI and headers that each request would have had over HTTP.
    pub request: request::Parts,
    /// The call that opened the socket.
    pub opening: Call,
    pub ends: Arc<SocketEnds>,
    /// Once this is cancelled, each lane ends after its open request.
    pub closing: CancellationToken,
    /// The error to send the client when the socket closes, if any.
    pub closing_error: parking_lot::Mutex<Option<Rejection>>,
    /// The client has sent input outside a request, so pleat's copy of the history is incomplete.
    pub has_unseen_input: AtomicBool,
}

pub struct Lane {
    pub name: Option<String>,
    pub state: Arc<LaneState>,
    pub requests: mpsc::Receiver<LaneRequest>,
}

pub struct LaneRequest {
    pub create: CreateFrame,
    /// See [`SocketTurn::of_request`].
    pub unsent: oneshot::Sender<()>,
}

impl SocketContext<'_> {
    /// Admits one request under the current settings. If they no longer allow this socket, it is closed.
    pub async fn admit(&self, own_headers: HeaderMap) -> Option<Call> {
        let mut request = self.request.clone();
        request.headers.extend(own_headers);
        let fault = match self.admission.admit(self.peer, request).await {
            Ok(call)
                if call.upstream.address == self.opening.upstream.address
                    && call.client.name == self.opening.client.name =>
            {
                return Some(Call { is_on_socket: true, ..call });
            }
            // The settings now route this elsewhere. The client will open a new socket, which goes there.
            Ok(_) => None,
            Err(rejection) => Some(rejection),
        };
        *self.closing_error.lock() = fault;
        self.closing.cancel();
        None
    }

    pub async fn reject(&self, rejection: &Rejection, lane: Option<&str>) -> Result<(), Disconnected> {
        self.admission.report(rejection, true);
        self.ends.client.send([message(rejection.as_frame(lane))]).await
    }

    /// Warns once that this harness uses a feature which stops pleat from tracking its history.
    pub fn note_unfollowed(&self, cause: &str) {
        let harness = self.opening.harness.escape_debug();
        self.admission.notes.say(format!(
            "{harness} uses {cause} on its socket. pleat relays and records those requests, but cannot track or cut \
             their history"
        ));
    }
}

impl Lane {
    /// Runs until the socket closes. An error means that the socket is no longer usable.
    pub async fn run(mut self, context: &SocketContext<'_>) -> Result<(), Disconnected> {
        let mut history_share = None;
        loop {
            tokio::select! {
                biased;
                event = self.state.next_event() => match event {
                    Some(frame) => self.pass_on(context, frame).await?,
                    None => return Ok(()),
                },
                () = context.closing.cancelled() => return Ok(()),
                Some(request) = self.requests.recv() => {
                    self.serve(context, request).await?;
                    drop(history_share.take());
                    history_share = self.keep_history(context);
                }
            }
        }
    }

    async fn serve(&self, context: &SocketContext<'_>, request: LaneRequest) -> Result<(), Disconnected> {
        let LaneRequest { mut create, unsent } = request;
        let Some(mut call) = context.admit(std::mem::take(&mut create.headers)).await else { return Ok(()) };
        if create.is_warm_up {
            call.hints.kind = Some(RequestKind::Auxiliary);
        }
        let (client, is_from_pleat) = (call.client.clone(), create.is_from_pleat);
        let has_unseen_input = self.name.is_none() && context.has_unseen_input.swap(false, Relaxed);
        let begun = self.state.history.lock().begin(create, has_unseen_input);
        let reply = async {
            let (body, known_prefix) = begun.map_err(unknown_history)?;
            let mut received = context.exchange.bodies.hold(&call.settings.config, body)?;
            received.known_prefix = known_prefix;
            let turn = SocketTurn::of_request(self.state.clone(), unsent);
            context.exchange.run_received(call, Api::Responses, received, Some(turn)).await
        };
        let reply = reply.await.map_err(|rejection| rejection.with_client(&client.name));
        if let Some(reply) = reply.as_ref().ok().filter(|_| is_from_pleat) {
            context.ends.client.send([message(head_frame(reply.headers(), self.name.as_deref()))]).await?;
        }
        self.relay(context, reply).await?;
        self.state.history.lock().close_request();
        Ok(())
    }

    /// Relays a frame that arrives while no request is open. If it starts a response that the provider began by itself,
    /// that response is recorded as a round-trip.
    async fn pass_on(&self, context: &SocketContext<'_>, frame: Bytes) -> Result<(), Disconnected> {
        let response = match ServerFrame::read(&frame) {
            event if self.state.history.lock().is_second_end(&event) => None,
            ServerFrame::Created(response) | ServerFrame::Ended(response) => Some(response),
            ServerFrame::Head(_) => return Ok(()),
            other => {
                self.state.observe(other);
                None
            }
        };
        let Some(response) = response else { return context.ends.client.send([message(frame)]).await };
        self.state.history.lock().lose_track();
        // This response has consumed the input that was sent outside a request.
        context.has_unseen_input.fetch_and(self.name.is_some(), Relaxed);
        let body = self.state.history.lock().body_of_successor(response);
        // The response costs money, so it is recorded even if its client has lost access.
        let call = context.admit(HeaderMap::new()).await.unwrap_or_else(|| context.opening.once_more());
        let turn = SocketTurn::under_way(self.state.clone(), frame);
        let reply = context.exchange.run_received(call, Api::Responses, body.into(), Some(turn)).await;
        self.relay(context, reply).await
    }

    async fn relay(
        &self,
        context: &SocketContext<'_>,
        reply: Result<Response<Body>, Rejection>,
    ) -> Result<(), Disconnected> {
        let mut body = match reply {
            Ok(reply) => reply.into_body(),
            Err(rejection) => {
                context.reject(&rejection, self.name.as_deref()).await?;
                // Close the socket after a timeout, because a late response would be mistaken for the next request's.
                return if rejection.is_upstream_failure() { Err(Disconnected) } else { Ok(()) };
            }
        };
        let mut pending = BytesMut::new();
        while let Some(chunk) = body.frame().await {
            pending.extend_from_slice(&chunk.map_err(|_| Disconnected)?.into_data().unwrap_or_default());
            let whole = pending.split_to(memchr::memrchr(FRAME_END, &pending).map_or(0, |end| end + 1)).freeze();
            let frames = whole.split(|&byte| byte == FRAME_END).filter(|frame| !frame.is_empty());
            context.ends.client.send(frames.map(|frame| message(whole.slice_ref(frame)))).await?;
        }
        // A refusal is a single frame without a terminator.
        if pending.is_empty() { Ok(()) } else { context.ends.client.send([message(pending)]).await }
    }

    /// Charges the lane's history against the memory limit for all sockets, or forgets it if the limit is reached.
    fn keep_history(&self, context: &SocketContext<'_>) -> Option<MemoryShare> {
        let mut history = self.state.history.lock();
        let mut share = context.exchange.socket_histories.empty_share();
        if share.grow_to(&context.admission.settings.get().config, history.memory_bytes()).is_ok() {
            return Some(share);
        }
        history.forget();
        let note = "the histories of the open sockets have reached --in-flight-mib, so clients must send their whole history \
             again; raise that limit";
        context.admission.notes.say(note.to_owned());
        None
    }
}

fn unknown_history(_: UnknownHistory) -> Rejection {
    let message = "the previous response is not known on this socket; send the whole history";
    Rejection::new(StatusCode::BAD_REQUEST, UNKNOWN_HISTORY, message)
}
