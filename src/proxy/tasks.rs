//! Tasks that outlive a request, but not the proxy.

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

#[derive(Default)]
pub struct Tasks(Mutex<JoinSet<()>>);

impl Tasks {
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let Ok(runtime) = Handle::try_current() else { return };
        let mut tasks = self.0.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn_on(task, &runtime);
    }

    pub async fn cancel_all(&self) {
        self.take().shutdown().await;
    }

    pub async fn wait_for_all(&self) {
        let mut tasks = self.take();
        while tasks.join_next().await.is_some() {}
    }

    fn take(&self) -> JoinSet<()> {
        std::mem::take(&mut self.0.lock())
    }
}
