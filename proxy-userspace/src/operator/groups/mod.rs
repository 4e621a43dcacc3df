//! The controller of groups.
//!
//! A `reconcile` checks the group's `class`, makes its `template` and `objects`, reads each Pod as a
//! `member`, takes the next step of the `roll`, and writes the `status`. A group of type
//! `kube-apiserver` also gets what `api_server` gives it, and one on the host's network a `key` for
//! its `floating` addresses. Only `api_server`, `key`, `reconcile` and `reports` do I/O.

mod api_server;
mod class;
mod floating;
mod key;
mod member;
mod objects;
mod reconcile;
mod reports;
mod roll;
#[cfg(test)]
mod samples;
mod status;
mod template;

use std::{collections::HashMap, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use kube::ResourceExt;
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};
use tracing::warn;

use self::reconcile::{State, reconcile};
use super::{Context, cache::Changes};

/// Some steps fall due with time alone. A reconcile that finds nothing to do sends no request.
const RESYNC_INTERVAL: Duration = Duration::from_secs(1);
/// Lets a burst of changes make one reconcile.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
const RETRY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(200))
    .with_max_delay(MAX_BACKOFF)
    .without_max_times();

/// Each group has a task of its own, so that one's slow Pods hold up no other.
pub async fn run(context: Arc<Context>) {
    let mut changes = Changes::of([context.groups.subscribe()]);
    let mut tasks = HashMap::<String, JoinHandle<()>>::new();
    loop {
        tasks.retain(|_, task| !task.is_finished());
        for name in context.groups.all().iter().map(|group| group.name_any()) {
            let start = |name: &String| tokio::spawn(control_loop(context.clone(), name.clone()));
            tasks.entry(name).or_insert_with_key(start);
        }
        let _ = timeout(RESYNC_INTERVAL, changes.next()).await;
    }
}

/// Ends with the group, whose objects the garbage collector then removes.
async fn control_loop(context: Arc<Context>, name: String) {
    let mut changes = Changes::of([
        context.groups.subscribe(),
        context.classes.subscribe(),
        context.config_maps.subscribe(),
        context.secrets.subscribe(),
        context.stateful_sets.subscribe(),
        context.daemon_sets.subscribe(),
        context.pods.subscribe(),
    ]);
    let (mut state, mut backoff) = (State::default(), RETRY.build());
    while let Some(group) = context.groups.get("", &name) {
        match reconcile(&context, &group, &mut state).await {
            Ok(()) => {
                backoff = RETRY.build();
                sleep(MIN_INTERVAL).await;
            }
            Err(error) => {
                warn!(group = %name, %error, "reconcile failed");
                sleep(backoff.next().unwrap_or(MAX_BACKOFF)).await;
            }
        }
        let _ = timeout(RESYNC_INTERVAL, changes.next()).await;
    }
}
