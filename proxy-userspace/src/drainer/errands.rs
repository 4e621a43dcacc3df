//! What a process that drains owes its cluster: to keep within its grace period, to leave an Event,
//! and to take its marker away.

use std::time::Duration;

use tokio::{task::JoinHandle, time::timeout};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::Drainer;
use crate::k8s::Cluster;

/// How long the exit waits for the API server to take the drain's Event and remove its marker.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Errands {
    drainer: Drainer,
    events: JoinHandle<()>,
    closing: CancellationToken,
}

impl Errands {
    pub fn start(drainer: &Drainer, cluster: &Cluster) -> Self {
        tokio::spawn(follow_grace_period(drainer.clone(), cluster.clone()));
        let closing = CancellationToken::new();
        Self {
            events: tokio::spawn(cluster.clone().record(drainer.reports(), closing.clone())),
            drainer: drainer.clone(),
            closing,
        }
    }

    /// Call it just before the exit.
    pub async fn finish(self) {
        self.closing.cancel();
        let (event, marker) = tokio::join!(
            timeout(PATIENCE, self.events),
            timeout(PATIENCE, self.drainer.tidy_up())
        );
        if marker.is_err() && self.drainer.state().progress.is_none() {
            warn!("exiting before the drain's marker is removed; it goes with the Pod");
        }
        if event.is_err() {
            warn!("exiting without the drain's Event, which the API server has not taken");
        }
    }
}

/// A second deletion can shorten the grace period.
async fn follow_grace_period(drainer: Drainer, cluster: Cluster) {
    let mut known = None;
    loop {
        known = cluster.until(|it| it.drain_by != known).await.drain_by;
        if let Some(time) = known {
            drainer.cap_deadline(time);
        }
    }
}
