//! Chooses the threads that serve a connection. Waking a second thread costs a request more than its own work does. So
//! the first few connections share the single I/O thread that the process starts with, and further ones are spread over
//! all cores.

use tokio::runtime::{Builder, Handle, Runtime};

const FEW_CONNECTIONS: usize = 16;

#[derive(Default)]
pub struct Runtimes {
    crowd: Option<Runtime>,
}

impl Runtimes {
    /// Returns the runtime for a new connection, given the number that are already `open`.
    pub fn choose(&mut self, open: usize) -> Handle {
        if open < FEW_CONNECTIONS {
            return Handle::current();
        }
        if self.crowd.is_none() {
            self.crowd = Builder::new_multi_thread().enable_all().build().ok();
        }
        self.crowd.as_ref().map_or_else(Handle::current, |crowd| crowd.handle().clone())
    }
}

impl Drop for Runtimes {
    /// Dropping a runtime inside another one panics, so it is shut down as blocking work.
    fn drop(&mut self) {
        if let Some(crowd) = self.crowd.take() {
            crate::runtime::blocking(|| crowd.shutdown_timeout(std::time::Duration::from_secs(1)));
        }
    }
}
