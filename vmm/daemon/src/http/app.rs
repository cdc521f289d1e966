//! What the routes share.

use std::sync::Arc;

use bellows_api::Refusal;

use super::problem::Problem;
use super::server::Closing;
use crate::daemon::Daemon;

#[derive(Clone)]
pub struct App {
    pub daemon: Arc<Daemon>,
    pub closing: Closing,
}

impl App {
    /// Runs work that blocks, or that grows with the number of blocks, off the server's thread.
    pub async fn aside<T: Send + 'static>(
        self,
        work: impl FnOnce(&Daemon) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Problem> {
        Ok(tokio::task::spawn_blocking(move || work(&self.daemon)).await??)
    }
}
