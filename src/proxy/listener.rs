//! Accepts connections, and drains them when told to stop.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context as _;
use futures_util::FutureExt;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use listenfd::ListenFd;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use super::peer::Peer;
use super::route::ClientConnection;
use super::runtimes::Runtimes;
use super::write_timeout::WriteTimeout;
use super::{Proxy, pings, route, tls};
use crate::config::service::LAUNCHD_SOCKET;
use crate::spend::LostRecords;

const BACKLOG: u32 = 4096;
/// Up to this many connections beyond the limit get an error response. Any more are closed at once.
const MAX_TURNED_AWAY: usize = 256;
/// The most concurrent requests on one HTTP/2 connection.
const MAX_STREAMS: u32 = 256;

/// Runs HTTP/2 requests as tasks that end with the proxy, so that each is recorded before the ledger closes.
#[derive(Clone)]
struct StreamExecutor(Arc<Proxy>);

impl<Task: Future<Output = ()> + Send + 'static> hyper::rt::Executor<Task> for StreamExecutor {
    fn execute(&self, task: Task) {
        self.0.streams.spawn(task);
    }
}

/// Takes the socket that a service manager has handed over, or else binds one.
pub fn inherit_or_bind(mut inherited: ListenFd, address: SocketAddr) -> anyhow::Result<TcpListener> {
    let socket = inherited.take_tcp_listener(0).context("the socket that pleat was handed does not listen for TCP")?;
    let Some(socket) = socket.or_else(socket_of_launchd) else { return bind(address) };
    // Access control goes by the address in the settings, so the real socket must be no more exposed than that.
    let real = socket.local_addr()?;
    anyhow::ensure!(
        real.ip().is_loopback() || !address.ip().is_loopback(),
        "pleat was handed a socket on {real}, which other machines can reach; if you intend that, pass --listen {real}"
    );
    raise_file_limit();
    socket.set_nonblocking(true)?;
    Ok(TcpListener::from_std(socket)?)
}

/// Takes the socket from launchd, which hands it over by name and only to the job that it started.
fn socket_of_launchd() -> Option<std::net::TcpListener> {
    #[cfg(unix)]
    if cfg!(target_os = "macos") {
        let binding: service_binding::Binding = format!("fd://{LAUNCHD_SOCKET}").parse().ok()?;
        // The crate treats every inherited socket as a Unix socket.
        let service_binding::Listener::Unix(socket) = binding.try_into().ok()? else { return None };
        // Unlike the original descriptor, a clone is closed in the commands that pleat starts.
        return std::os::fd::OwnedFd::from(socket).try_clone().ok().map(Into::into);
    }
    None
}

/// Raises the limit on open files. Each stream needs two, and the usual soft limit is 1,024.
fn raise_file_limit() {
    #[cfg(unix)]
    {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit { current: current.max(Some(maximum.unwrap_or(u64::MAX).min(65_536))), maximum },
        );
    }
}

pub fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    raise_file_limit();
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().with_context(|| format!("cannot listen on {address}; choose another address or port with --listen"))
}

/// Serves until `stop` completes. It then lets the replies in flight finish, unless `abort` completes first, and stores
/// their records. Returns the records that could not be written anywhere.
pub async fn serve(
    proxy: Arc<Proxy>,
    listener: TcpListener,
    stop: impl Future<Output = ()>,
    abort: impl Future<Output = ()>,
) -> Option<LostRecords> {
    let mut upkeep = JoinSet::new();
    let mut connections = JoinSet::new();
    let stopping = CancellationToken::new();
    let services = &proxy.exchange.services;
    let objects = services.objects.clone();
    upkeep.spawn(proxy.accounting.clone().keep_up());
    upkeep.spawn(proxy.keys.clone().keep_up());
    upkeep.spawn(async move { objects.keep_up().await });
    upkeep.spawn(services.background.clone().resume(proxy.run.is_some()));
    let warming = upkeep.spawn(pings::keep_up(services.clone(), proxy.settings.clone()));
    let mut stop = pin!(stop);
    let mut runtimes = Runtimes::default();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            Some(_) = connections.join_next() => continue,
            () = &mut stop => break,
        };
        let limit = proxy.settings().config.max_connections as usize;
        match accepted {
            Ok((stream, _)) if connections.len() < limit + MAX_TURNED_AWAY => {
                let served = serve_connection(proxy.clone(), stream, connections.len() < limit, stopping.clone());
                connections.spawn_on(served, &runtimes.choose(connections.len()));
            }
            Ok(_) => proxy.accounting.metrics.count_rejection("overloaded"),
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    warming.abort();
    stopping.cancel();
    let drained = async { while connections.join_next().await.is_some() {} };
    tokio::select! {
        _ = tokio::time::timeout(proxy.settings().config.drain_timeout, drained) => {}
        () = abort => {}
    }
    connections.shutdown().await;
    proxy.streams.cancel_all().await;
    proxy.exchange.compactor.summaries.cancel_all().await;
    services.late_records.wait_for_all().await;
    upkeep.shutdown().await;
    services.background.polls.cancel_all().await;
    services.objects.save().await;
    // The store logs its own errors.
    let _ = proxy.keys.save_uses().await;
    proxy.exchange.recorder.iter().for_each(|recorder| recorder.finish());
    let lost = proxy.accounting.close().await;
    // The store's connections may run on these runtimes, so they must outlive the flush.
    drop(runtimes);
    lost
}

async fn serve_connection(
    proxy: Arc<Proxy>,
    stream: TcpStream,
    has_room: bool,
    stopping: CancellationToken,
) -> io::Result<()> {
    // Register the socket with the runtime that serves it.
    let stream = TcpStream::from_std(stream.into_std()?)?;
    let timeout = proxy.settings().config.client_timeout;
    stream.set_nodelay(true)?;
    let peer = Peer::new(stream.peer_addr()?, stream.local_addr()?);
    let stream = match proxy.settings().config.tls.clone() {
        None => Either::Left(WriteTimeout::new(stream, timeout)),
        Some(config) => match stopping.run_until_cancelled(Box::pin(tls::accept(config, stream, timeout))).await {
            Some(stream) => Either::Right(Box::new(stream?)),
            None => return Ok(()),
        },
    };
    let connection =
        Arc::new(ClientConnection { peer, has_room, has_sent_request: false.into(), socket: Default::default() });
    let (router, shared) = (proxy.clone(), connection.clone());
    let service = service_fn(move |request| {
        route::respond(router.clone(), shared.clone(), request).map(Ok::<_, Infallible>).boxed()
    });
    // AWS's SDK for JavaScript speaks HTTP/2 to Bedrock, also without TLS.
    let mut http = hyper_util::server::conn::auto::Builder::new(StreamExecutor(proxy.clone()));
    http.http1().timer(TokioTimer::new()).header_read_timeout(timeout);
    let mut http2 = http.http2();
    http2
        .timer(TokioTimer::new())
        .keep_alive_interval(timeout)
        .keep_alive_timeout(timeout)
        .max_concurrent_streams(MAX_STREAMS);
    let mut served = pin!(http.serve_connection_with_upgrades(TokioIo::new(stream), service));
    // hyper has no timeout for a connection that has not yet shown its HTTP version, nor for an HTTP/2 connection that
    // is over the limit.
    let idle_timeout = async {
        tokio::time::sleep(timeout).await;
        if has_room && connection.has_sent_request.load(Relaxed) {
            std::future::pending::<()>().await;
        }
    };
    let outcome = tokio::select! {
        biased;
        outcome = served.as_mut() => outcome,
        () = idle_timeout => return Ok(()),
        () = stopping.cancelled() => {
            served.as_mut().graceful_shutdown();
            served.await
        }
    };
    outcome.map_err(io::Error::other)?;
    let socket = connection.socket.lock().take();
    if let Some(socket) = socket {
        // Few connections become WebSockets. Boxing this future saves its memory in all the others.
        Box::pin(socket.serve(proxy.admission(), &proxy.exchange, &connection.peer, &stopping)).await?;
    }
    Ok(())
}
