//! The signals that ask pleat to stop.

/// SIGTERM and Ctrl-C, from the moment that this is made.
pub struct Stops {
    #[cfg(unix)]
    signals: tokio::sync::Mutex<[tokio::signal::unix::Signal; 2]>,
}

#[cfg(unix)]
impl Stops {
    pub fn listen() -> std::io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self { signals: [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?].into() })
    }

    pub async fn next(&self) {
        let [terminate, interrupt] = &mut *self.signals.lock().await;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

#[cfg(not(unix))]
impl Stops {
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self {})
    }

    pub async fn next(&self) {
        let _ = tokio::signal::ctrl_c().await;
    }
}
