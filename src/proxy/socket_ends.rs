//! The two connections of a relayed WebSocket: writing to either, and reading the client's within the limits.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Sink, SinkExt, Stream, StreamExt};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use pleat_wire::encoding::MAX_BODY;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message, Utf8Bytes};
use tokio_util::io::InspectReader;

use super::error::Rejection;
use super::request_body::{self, BodyReader, MemoryShare};
use crate::config::Config;

/// OpenAI closes a socket after an hour, so this timeout only ends sockets that another provider would keep forever.
const MAX_IDLE: Duration = Duration::from_mins(65);
/// This is small, because the buffer is zeroed for each read and each socket has two.
const READ_BUFFER_BYTES: usize = 16 * 1024;

pub type Frames = Pin<Box<dyn Stream<Item = Result<Message, Error>> + Send>>;

/// The connections that the lanes of a socket share.
pub struct SocketEnds {
    pub client: Outlet,
    pub upstream: Outlet,
    pub is_upstream_pleat: bool,
    /// The subscription limits that the provider has reported since a round-trip last took them.
    pub rate_limits: Mutex<HeaderMap>,
}

/// The writing half of a connection.
pub struct Outlet {
    sink: tokio::sync::Mutex<Pin<Box<dyn Sink<Message, Error = Error> + Send>>>,
    timeout: Duration,
}

/// The other side has closed the connection or stopped reading.
pub struct Disconnected;

/// The reading half of the client's connection. A frame counts against the bytes in flight while it arrives.
pub struct ClientReader<'a> {
    frames: Frames,
    bodies: &'a BodyReader,
    config: Arc<Config>,
    arriving: Arc<Mutex<MemoryShare>>,
    overloads: tokio::sync::mpsc::Receiver<Rejection>,
}

/// Splits a connection that has just been upgraded. A write may take up to `timeout`.
pub async fn split(
    connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    role: Role,
    timeout: Duration,
) -> (Outlet, Frames) {
    let config = WebSocketConfig::default().read_buffer_size(READ_BUFFER_BYTES);
    let config = config.max_message_size(Some(MAX_BODY)).max_frame_size(Some(MAX_BODY));
    let (sink, frames) = WebSocketStream::from_raw_socket(connection, role, Some(config)).await.split();
    (Outlet { sink: tokio::sync::Mutex::new(Box::pin(sink)), timeout }, frames.boxed())
}

/// Wraps JSON in a frame. Bytes that are not UTF-8 arrived in a binary frame, and are sent on in one.
pub fn message(frame: impl Into<Bytes>) -> Message {
    let frame = frame.into();
    Utf8Bytes::try_from(frame.clone()).map_or(Message::Binary(frame), Message::Text)
}

impl Outlet {
    /// Sends these frames in one write.
    pub async fn send(&self, messages: impl IntoIterator<Item = Message>) -> Result<(), Disconnected> {
        let messages: Vec<Message> = messages.into_iter().collect();
        let write = async {
            let mut sink = self.sink.lock().await;
            for message in messages {
                sink.feed(message).await?;
            }
            sink.flush().await
        };
        tokio::time::timeout(self.timeout, write).await.ok().and_then(Result::ok).ok_or(Disconnected)
    }

    /// Begins the closing handshake, or answers the other side's.
    pub async fn close(&self, frame: Option<CloseFrame>) {
        let mut sink = self.sink.lock().await;
        let _ = sink.send(Message::Close(frame)).await;
        let _ = sink.close().await;
    }
}

impl<'a> ClientReader<'a> {
    pub async fn new(
        connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        bodies: &'a BodyReader,
        config: &Arc<Config>,
    ) -> (Outlet, Self) {
        let arriving = Arc::new(Mutex::new(bodies.empty_share()));
        let (report_overload, overloads) = tokio::sync::mpsc::channel(1);
        let (share, limits) = (arriving.clone(), config.clone());
        let counted = InspectReader::new(connection, move |bytes| {
            let mut share = share.lock();
            let size = share.own as usize + bytes.len();
            // Small frames, such as a ping or an interruption, must not end a socket because other requests have filled
            // the limit.
            if let Some(overload) = share.grow_to(&limits, size).err().filter(|_| size > READ_BUFFER_BYTES) {
                let _ = report_overload.try_send(overload);
            }
        });
        let (outlet, frames) = split(counted, Role::Server, config.idle_timeout).await;
        (outlet, Self { frames, bodies, config: config.clone(), arriving, overloads })
    }

    /// Returns the next data frame with its share of the bytes in flight, or `None` once the client has left.
    pub async fn next(&mut self) -> Result<Option<(Message, MemoryShare)>, Rejection> {
        let timeout = self.config.client_timeout;
        let (mut idle, mut arrived) = (Duration::ZERO, 0);
        while idle < MAX_IDLE {
            let next = tokio::select! {
                biased;
                Some(overload) = self.overloads.recv() => return Err(overload),
                next = tokio::time::timeout(timeout, self.frames.next()) => next,
            };
            let mut arriving = self.arriving.lock();
            match next {
                Err(_) if arriving.own > 0 && arriving.own == arrived => {
                    let message = format!("a frame stalled for {timeout:?}");
                    return Err(Rejection::new(StatusCode::REQUEST_TIMEOUT, "client_timeout", message));
                }
                Err(_) => (idle, arrived) = (idle + timeout, arriving.own),
                Ok(Some(Err(Error::Capacity(_)))) => return Err(request_body::too_large()),
                Ok(None | Some(Err(_) | Ok(Message::Close(_)))) => break,
                Ok(Some(Ok(message))) => {
                    let share = std::mem::replace(&mut *arriving, self.bodies.empty_share());
                    if message.is_text() || message.is_binary() {
                        return Ok(Some((message, share)));
                    }
                    idle = Duration::ZERO;
                }
            }
        }
        Ok(None)
    }
}
