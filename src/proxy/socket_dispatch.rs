//! Hands each frame of a socket to its lane, and runs the lanes. A lane is the sequence of requests with one
//! `stream_id`.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, future};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use pleat_wire::Api;
use pleat_wire::json::Json;
use pleat_wire::prompt::LITTLE_WORK;
use pleat_wire::socket::{ClientFrame, CreateFrame, lane_of};
use tokio::sync::{mpsc, oneshot};
use tokio_tungstenite::tungstenite::Message;

use super::error::Rejection;
use super::held_key;
use super::request_body::MemoryShare;
use super::socket_ends::Disconnected;
use super::socket_lane::{Lane, LaneRequest, SocketContext};
use super::socket_turn::LaneState;
use crate::runtime::blocking_if;

const MAX_LANES: usize = 64;
/// When this many frames are waiting, pleat stops reading from their sender.
pub const MAX_WAITING_FRAMES: usize = 32;

/// The channels of each lane, by its `stream_id`. The map is emptied when the provider closes the socket.
#[derive(Default)]
pub struct Lanes(Mutex<HashMap<Option<String>, LaneInbox>>);

#[derive(Clone)]
struct LaneInbox {
    requests: mpsc::Sender<LaneRequest>,
    events: mpsc::Sender<Bytes>,
    state: std::sync::Weak<LaneState>,
}

impl Lanes {
    pub fn add(&self, name: Option<String>, context: &SocketContext<'_>) -> Lane {
        let (to_requests, requests) = mpsc::channel(1);
        let (to_events, events) = mpsc::channel(MAX_WAITING_FRAMES);
        let state = Arc::new(LaneState::new(context.ends.clone(), events));
        let inbox = LaneInbox { requests: to_requests, events: to_events, state: Arc::downgrade(&state) };
        self.0.lock().insert(name.clone(), inbox);
        Lane { name, state, requests }
    }

    /// Closes all lanes. Each ends after relaying the frames that it has received.
    pub fn close(&self) {
        self.0.lock().clear();
    }

    fn get(&self, name: &Option<String>) -> Option<LaneInbox> {
        self.0.lock().get(name).cloned()
    }

    fn states(&self) -> Vec<Arc<LaneState>> {
        self.0.lock().values().filter_map(|inbox| inbox.state.upgrade()).collect()
    }

    /// Returns the channel for a frame from the provider. A frame of an unknown lane goes to the default lane.
    pub fn events_of(&self, frame: &[u8]) -> Option<mpsc::Sender<Bytes>> {
        let lanes = self.0.lock();
        let own = (lanes.len() > 1).then(|| lanes.get(&lane_of(frame))).flatten();
        own.or(lanes.get(&None)).map(|inbox| inbox.events.clone())
    }

    /// Completes when no lane reads the provider's frames any more.
    pub async fn all_unread(&self) {
        let inboxes: Vec<LaneInbox> = self.0.lock().values().cloned().collect();
        future::join_all(inboxes.iter().map(|inbox| inbox.events.closed())).await;
    }
}

/// Runs the lanes until all have ended, or until one fails.
pub async fn run_lanes(
    first: Lane,
    waiting: mpsc::Receiver<(Message, MemoryShare)>,
    lanes: &Lanes,
    context: &SocketContext<'_>,
) -> Result<(), Disconnected> {
    let (to_start, mut new_lanes) = mpsc::unbounded_channel();
    let mut dispatching = pin!(dispatch(waiting, lanes, to_start, context));
    let mut running = FuturesUnordered::from_iter([first.run(context)]);
    loop {
        tokio::select! {
            biased;
            outcome = &mut dispatching => return outcome,
            Some(lane) = new_lanes.recv() => running.push(Lane::run(lane, context)),
            outcome = running.next() => match outcome {
                Some(outcome) => outcome?,
                None => return Ok(()),
            },
        }
    }
}

/// Dispatches the client's frames in order: a request goes to its lane, and any other frame straight to the provider.
async fn dispatch(
    mut waiting: mpsc::Receiver<(Message, MemoryShare)>,
    lanes: &Lanes,
    to_start: mpsc::UnboundedSender<Lane>,
    context: &SocketContext<'_>,
) -> Result<(), Disconnected> {
    while let Some((message, share)) = waiting.recv().await {
        let frame = message.clone().into_data();
        let checked = match blocking_if(frame.len() > 8 * LITTLE_WORK, || ClientFrame::read(&frame)) {
            ClientFrame::Create(create) => {
                // Release the frame's share, because the request is charged for its whole history instead.
                drop(share);
                hand_to_lane(*create, lanes, &to_start, context).await?;
                continue;
            }
            kind => check_other_frame(&kind, frame, lanes, context).await,
        };
        match checked {
            Ok(()) => {
                lanes.states().iter().for_each(|lane| lane.expect_stray_error());
                context.ends.upstream.send([message]).await?;
            }
            Err(rejection) => context.reject(&rejection.with_client(&context.opening.client.name), None).await?,
        }
    }
    Ok(())
}

/// Queues a request on its lane, and returns once it has been sent or rejected.
async fn hand_to_lane(
    create: CreateFrame,
    lanes: &Lanes,
    to_start: &mpsc::UnboundedSender<Lane>,
    context: &SocketContext<'_>,
) -> Result<(), Disconnected> {
    let name = create.lane.clone();
    let count = lanes.0.lock().len();
    if count > 0 && lanes.get(&name).is_none() {
        if count > MAX_LANES {
            let message = format!("a socket may use at most {MAX_LANES} values of stream_id; open another socket");
            let rejection = Rejection::new(StatusCode::BAD_REQUEST, "invalid_request_error", message);
            return context.reject(&rejection, name.as_deref()).await;
        }
        context.note_unfollowed("lanes (stream_id)");
        let _ = to_start.send(lanes.add(name.clone(), context));
    }
    // A lane that has ended drops the request. Its client then sees the socket close, and retries.
    let (unsent, sent) = oneshot::channel();
    if let Some(requests) = lanes.get(&name).map(|inbox| inbox.requests) {
        let _ = requests.send(LaneRequest { create, unsent }).await;
        let _ = sent.await;
    }
    Ok(())
}

/// Applies a request's access and spending checks to another kind of frame, where that can name objects or cost money.
async fn check_other_frame(
    kind: &ClientFrame,
    frame: Bytes,
    lanes: &Lanes,
    context: &SocketContext<'_>,
) -> Result<(), Rejection> {
    let SocketContext { exchange, opening, admission, .. } = context;
    held_key::check_body(admission.objects, opening, &frame.into(), None).await?;
    match kind {
        ClientFrame::Steer => {
            let Some(call) = context.admit(HeaderMap::new()).await else {
                return Err(Rejection::new(StatusCode::SERVICE_UNAVAILABLE, "websocket", "this socket is closing"));
            };
            if let Some(lane) = lanes.get(&None).and_then(|inbox| inbox.state.upgrade()) {
                let body = lane.history.lock().body_of_successor(Json::default());
                exchange.check_limits(&call, Api::Responses, &body.into()).await?;
            }
            context.note_unfollowed("steering");
        }
        ClientFrame::Upload => context.note_unfollowed("content buffers"),
        ClientFrame::TooComplex => {
            let message = "the frame has too many JSON values; compact or clear the history in the harness";
            return Err(Rejection::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message));
        }
        ClientFrame::Create(_) | ClientFrame::Other => return Ok(()),
    }
    context.has_unseen_input.store(true, Relaxed);
    Ok(())
}
