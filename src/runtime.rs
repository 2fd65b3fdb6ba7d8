//! The clock, random ids, and the ways to run work without stalling other requests.

use std::path::PathBuf;
use std::sync::LazyLock;

use pleat_wire::time::Millis;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// Tests move the clock ahead by writing a number of milliseconds to the file that this variable names.
static CLOCK_OFFSET_FILE: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| std::env::var_os("PLEAT_TEST_CLOCK").map(PathBuf::from));

/// Tasks that outlive a request, but not the proxy.
#[derive(Default)]
pub struct Tasks {
    tracker: TaskTracker,
    cancellation: CancellationToken,
}

impl Tasks {
    /// Spawns the task. It does nothing once the runtime has shut down.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            self.tracker.spawn_on(self.cancellation.clone().run_until_cancelled_owned(task), &runtime);
        }
    }

    pub async fn cancel_all(&self) {
        self.cancellation.cancel();
        self.wait_for_all().await;
    }

    pub async fn wait_for_all(&self) {
        self.tracker.close();
        self.tracker.wait().await;
    }
}

pub fn now() -> Millis {
    let offset = CLOCK_OFFSET_FILE.as_ref().and_then(|path| std::fs::read_to_string(path).ok()?.parse().ok());
    jiff::Timestamp::now().as_millisecond().saturating_add(offset.unwrap_or(0))
}

/// Runs slow `work` on this thread, after moving the thread's other tasks to another one. Outside a runtime it simply
/// runs `work`.
pub fn blocking<T>(work: impl FnOnce() -> T) -> T {
    tokio::task::block_in_place(work)
}

/// Like [`blocking`], but only if the work is slow, because moving the other tasks costs more than quick work does.
pub fn blocking_if<T>(is_slow: bool, work: impl FnOnce() -> T) -> T {
    if is_slow { blocking(work) } else { work() }
}

/// A random number that is good enough for an id, but not for a secret.
pub fn random() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0)
}

pub fn short_id() -> String {
    format!("{:012x}", random() >> 16)
}

pub fn timestamp(at: Millis) -> jiff::Timestamp {
    jiff::Timestamp::from_millisecond(at).unwrap_or_default()
}

/// Runs a future that does slow work between its `await`s, polling it as [`blocking`] work.
pub async fn off_io_thread<T>(work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    std::future::poll_fn(|context| blocking(|| work.as_mut().poll(context))).await
}
