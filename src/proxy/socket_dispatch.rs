//! Hands each frame of a socket to its lane, and runs the lanes.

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

const MOST_LANES: usize = 64;
/// Past so many frames that wait, pleat stops reading from their sender.
pub const MOST_WAITING_FRAMES: usize = 32;

/// Where the frames of each lane go, by its name. It is emptied once the provider has closed the socket.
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
        let (to_events, events) = mpsc::channel(MOST_WAITING_FRAMES);
        let state = Arc::new(LaneState::new(context.ends.clone(), events));
        let inbox = LaneInbox { requests: to_requests, events: to_events, state: Arc::downgrade(&state) };
        self.0.lock().insert(name.clone(), inbox);
        Lane { name, state, requests }
    }

    /// Each lane ends once it has passed on what it has.
    pub fn close(&self) {
        self.0.lock().clear();
    }

    fn get(&self, name: &Option<String>) -> Option<LaneInbox> {
        self.0.lock().get(name).cloned()
    }

    fn states(&self) -> Vec<Arc<LaneState>> {
        self.0.lock().values().filter_map(|inbox| inbox.state.upgrade()).collect()
    }

    /// A frame of a lane that the client has not opened goes with those that have none.
    pub fn events_of(&self, frame: &[u8]) -> Option<mpsc::Sender<Bytes>> {
        let lanes = self.0.lock();
        let own = (lanes.len() > 1).then(|| lanes.get(&lane_of(frame))).flatten();
        own.or(lanes.get(&None)).map(|inbox| inbox.events.clone())
    }

    /// Ends once nobody waits for the provider's frames any more.
    pub async fn all_unread(&self) {
        let inboxes: Vec<LaneInbox> = self.0.lock().values().cloned().collect();
        future::join_all(inboxes.iter().map(|inbox| inbox.events.closed())).await;
    }
}

/// Ends when all lanes have, or as soon as one cannot go on.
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

/// Hands the client's frames on in their order: a request to its lane, and any other to the provider.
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
                // The request counts its whole history against the bytes in flight.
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
            Err(rejection) => context.reject(&rejection.of_client(&context.opening.client.name), None).await?,
        }
    }
    Ok(())
}

/// Returns once the request has gone out, or has come to nothing.
async fn hand_to_lane(
    create: CreateFrame,
    lanes: &Lanes,
    to_start: &mpsc::UnboundedSender<Lane>,
    context: &SocketContext<'_>,
) -> Result<(), Disconnected> {
    let name = create.lane.clone();
    let count = lanes.0.lock().len();
    if count > 0 && lanes.get(&name).is_none() {
        if count > MOST_LANES {
            let message = format!("a socket may have {MOST_LANES} values of stream_id; open another socket");
            let rejection = Rejection::new(StatusCode::BAD_REQUEST, "invalid_request_error", message);
            return context.reject(&rejection, name.as_deref()).await;
        }
        context.note_unfollowed("lanes (stream_id)");
        let _ = to_start.send(lanes.add(name.clone(), context));
    }
    // A lane that has ended takes no request. Its client then sees the socket close, and asks again.
    let (unsent, sent) = oneshot::channel();
    if let Some(requests) = lanes.get(&name).map(|inbox| inbox.requests) {
        let _ = requests.send(LaneRequest { create, unsent }).await;
        let _ = sent.await;
    }
    Ok(())
}

/// Holds a frame that is no request to the rules of one, as far as it can name objects or cost money.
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
