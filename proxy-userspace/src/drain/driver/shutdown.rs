//! What must reach the API server before the exit: the drain's Event, and its marker's deletion.

use std::time::Duration;

use tokio::{task::JoinHandle, time::timeout};
use tokio_util::sync::CancellationToken;
use tracing::{error, warn};

use super::{Drainer, event};

/// How long the exit waits for both.
const TIME_LIMIT: Duration = Duration::from_secs(1);

pub struct ShutdownTasks {
    drainer: Drainer,
    events: JoinHandle<()>,
    closing: CancellationToken,
}

impl ShutdownTasks {
    /// From now on each drain keeps within the Pod's grace period, and leaves an Event.
    pub fn start(drainer: &Drainer) -> Self {
        tokio::spawn(drainer.clone().follow_grace_period());
        let (cluster, closing) = (drainer.0.cluster.clone(), CancellationToken::new());
        Self {
            events: tokio::spawn(event::record(cluster, drainer.reports(), closing.clone())),
            drainer: drainer.clone(),
            closing,
        }
    }

    /// Call it just before the exit.
    pub async fn finish(self) {
        self.closing.cancel();
        let endpoint_task = self.drainer.0.lock().endpoint_task.take();
        let marker = async {
            if let Some(task) = endpoint_task
                && let Err(error) = task.await
            {
                error!(%error, "the endpoint watch has failed");
            }
        };
        let (event, marker) = tokio::join!(
            timeout(TIME_LIMIT, self.events),
            timeout(TIME_LIMIT, marker)
        );
        if marker.is_err() && self.drainer.state().progress.is_none() {
            warn!("exiting before the drain's marker is removed; it goes with the Pod");
        }
        if event.is_err() {
            warn!("exiting without the drain's Event, which the API server has not taken");
        }
    }
}
