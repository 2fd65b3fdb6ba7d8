//! Signals: those that stop or reload the server, and those that `pleat run` passes on to its command.

pub use platform::{Forwarder, Hangups, Stops};

#[cfg(unix)]
mod platform {
    use std::convert::Infallible;
    use std::task::Poll;

    use rustix::process::{Pid, Signal, getpgrp, kill_process};
    use tokio::signal::unix::{self, SignalKind};

    /// Receives SIGTERM and Ctrl-C, from the moment that it is created.
    pub struct Stops(tokio::sync::Mutex<Listener>);

    pub struct Hangups(Listener);

    pub struct Forwarder(Listener);

    struct Listener(Vec<(Signal, unix::Signal)>);

    impl Listener {
        fn new(signals: &[Signal]) -> std::io::Result<Self> {
            let listen = |&signal: &Signal| Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?));
            signals.iter().map(listen).collect::<std::io::Result<_>>().map(Self)
        }

        async fn next(&mut self) -> Signal {
            std::future::poll_fn(|context| {
                let arrived = self
                    .0
                    .iter_mut()
                    .find_map(|(signal, stream)| stream.poll_recv(context).is_ready().then_some(*signal));
                arrived.map_or(Poll::Pending, Poll::Ready)
            })
            .await
        }
    }

    impl Stops {
        pub fn listen() -> std::io::Result<Self> {
            Listener::new(&[Signal::TERM, Signal::INT]).map(|listener| Self(listener.into()))
        }

        pub async fn next(&self) {
            self.0.lock().await.next().await;
        }
    }

    impl Hangups {
        pub fn listen() -> std::io::Result<Self> {
            Listener::new(&[Signal::HUP]).map(Self)
        }

        pub async fn next(&mut self) {
            self.0.next().await;
        }
    }

    impl Forwarder {
        pub fn listen() -> std::io::Result<Self> {
            Listener::new(&[Signal::TERM, Signal::INT, Signal::QUIT, Signal::HUP, Signal::USR1, Signal::USR2]).map(Self)
        }

        pub async fn forward_to(&mut self, child: Option<u32>) -> Infallible {
            loop {
                let signal = self.0.next().await;
                // The terminal already sends Ctrl-C to the child, and a second one would make a harness exit.
                let is_shared = (signal == Signal::INT || signal == Signal::QUIT) && is_in_foreground();
                if let Some(child) = child.and_then(|id| Pid::from_raw(id as i32)).filter(|_| !is_shared) {
                    let _ = kill_process(child, signal);
                }
            }
        }
    }

    fn is_in_foreground() -> bool {
        std::fs::File::open("/dev/tty").is_ok_and(|terminal| rustix::termios::tcgetpgrp(terminal) == Ok(getpgrp()))
    }
}

/// Elsewhere, the console sends Ctrl-C to all its processes, so pleat only has to survive it.
#[cfg(not(unix))]
mod platform {
    pub struct Stops;
    pub type Forwarder = Stops;

    /// This platform has no SIGHUP.
    pub struct Hangups;

    impl Hangups {
        pub fn listen() -> std::io::Result<Self> {
            Ok(Self)
        }

        pub async fn next(&mut self) {
            std::future::pending().await
        }
    }

    impl Stops {
        pub fn listen() -> std::io::Result<Self> {
            Ok(Self)
        }

        pub async fn next(&self) {
            let _ = tokio::signal::ctrl_c().await;
        }

        pub async fn forward_to(&mut self, _child: Option<u32>) -> std::convert::Infallible {
            loop {
                self.next().await;
            }
        }
    }
}
