//! Responses over WebSocket: serves an open socket until one side closes it.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, future};
use http::HeaderMap;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role};
use tokio_util::sync::CancellationToken;

use super::admission::Admission;
use super::ended_trip::USAGE_WAIT;
use super::exchange::Exchange;
use super::peer::Peer;
use super::request_body::MemoryShare;
use super::socket_dispatch::{Lanes, MAX_WAITING_FRAMES, run_lanes};
use super::socket_ends::{self, ClientReader, Frames, SocketEnds};
use super::socket_handshake::Socket;
use super::socket_lane::SocketContext;

/// How long the other side gets to answer a closing frame.
const CLOSING_WAIT: Duration = Duration::from_secs(1);

impl Socket {
    /// Runs until either side closes the socket, its client loses access, or `stopping` is cancelled. In the last two
    /// cases, the open requests finish first.
    pub async fn serve(
        self,
        admission: Admission<'_>,
        exchange: &Exchange,
        peer: &Peer,
        stopping: &CancellationToken,
    ) -> io::Result<()> {
        let Self { client, upstream, is_upstream_pleat, request, opening } = self;
        let config = opening.settings.config.clone();
        let client = TokioIo::new(client.await.map_err(io::Error::other)?);
        let (client, client_reader) = ClientReader::new(client, &exchange.bodies, &config).await;
        let (upstream, upstream_frames) = socket_ends::split(upstream, Role::Client, config.idle_timeout).await;
        let context = &SocketContext {
            admission,
            exchange,
            peer,
            request,
            opening,
            ends: Arc::new(SocketEnds { client, upstream, is_upstream_pleat, rate_limits: Mutex::default() }),
            closing: stopping.child_token(),
            closing_error: Mutex::default(),
            has_unseen_input: false.into(),
        };
        let lanes = Lanes::default();
        let first_lane = lanes.add(None, context);
        let (to_dispatch, waiting) = mpsc::channel(MAX_WAITING_FRAMES);
        let from_client = read_client(client_reader, to_dispatch, context).shared();
        let from_upstream = read_upstream(upstream_frames, &lanes, context).shared();
        let has_broken = tokio::select! {
            biased;
            // When the provider closes, the lanes end by themselves after relaying what it has sent.
            () = from_upstream.clone().then(|_| future::pending()) => false,
            () = from_client.clone() => false,
            outcome = run_lanes(first_lane, waiting, &lanes, context) => outcome.is_err(),
            () = follow_settings(context) => false,
        };

        let closing_error = context.closing_error.lock().take();
        let own = |code: CloseCode, reason: &'static str| Some(CloseFrame { code, reason: reason.into() });
        let close_frame = match from_upstream.peek() {
            _ if closing_error.is_some() => own(CloseCode::Policy, ""),
            Some(Some(of_provider)) => of_provider.clone(),
            Some(None) => own(CloseCode::Error, "the connection to the upstream broke"),
            None if has_broken => own(CloseCode::Error, "the upstream's reply broke off or fell silent"),
            None => own(CloseCode::Away, ""),
        };
        let close_client = tokio::time::timeout(CLOSING_WAIT, async {
            if let Some(rejection) = &closing_error {
                let _ = context.reject(rejection, None).await;
            }
            future::join(context.ends.client.close(close_frame), from_client).await
        });
        let close_upstream = async {
            // A round-trip whose client left at the end of its text may still be reading the usage.
            let _ = tokio::time::timeout(USAGE_WAIT, future::select(pin!(lanes.all_unread()), from_upstream)).await;
            tokio::time::timeout(CLOSING_WAIT, context.ends.upstream.close(own(CloseCode::Normal, ""))).await
        };
        let _ = future::join(close_client, close_upstream).await;
        Ok(())
    }
}

/// Keeps reading while a request is being prepared, so that WebSocket pings are answered and a client that leaves is
/// noticed.
async fn read_client(
    mut reader: ClientReader<'_>,
    to_dispatch: mpsc::Sender<(Message, MemoryShare)>,
    context: &SocketContext<'_>,
) {
    loop {
        match reader.next().await {
            Ok(Some(frame)) => _ = to_dispatch.send(frame).await,
            Ok(None) => return,
            Err(rejection) => return *context.closing_error.lock() = Some(rejection),
        }
    }
}

/// Hands the provider's frames to their lanes. Returns its closing frame, or `None` if the connection broke.
async fn read_upstream(mut frames: Frames, lanes: &Lanes, context: &SocketContext<'_>) -> Option<Option<CloseFrame>> {
    let close_frame = loop {
        match frames.next().await {
            Some(Ok(Message::Text(frame))) => {
                if let Some(events) = lanes.events_of(frame.as_bytes()) {
                    let _ = events.send(frame.into()).await;
                }
            }
            Some(Ok(frame @ Message::Binary(_))) => _ = context.ends.client.send([frame]).await,
            Some(Ok(Message::Close(close_frame))) => break Some(close_frame),
            Some(Ok(Message::Ping(_) | Message::Pong(_) | Message::Frame(_))) => {}
            Some(Err(_)) | None => break None,
        }
    };
    lanes.close();
    close_frame
}

/// Closes the socket as soon as its key is revoked or a reload changes its upstream. This future never completes.
async fn follow_settings(context: &SocketContext<'_>) {
    let mut changes = context.admission.settings.changes();
    if !Arc::ptr_eq(&changes.borrow(), &context.opening.settings) {
        changes.mark_changed();
    }
    while changes.changed().await.is_ok() {
        context.admit(HeaderMap::new()).await;
    }
    future::pending().await
}
