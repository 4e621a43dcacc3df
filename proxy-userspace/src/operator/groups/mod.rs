//! The controller of groups.
//!
//! A `pass` judges the group's `class`, makes its `template` and `objects`, reads each Pod as a
//! `member`, takes the next step of the `roll`, and writes the `status`. A group of type
//! `kube-apiserver` also gets what `api_server` gives it. Only that, `pass` and `reports` do any I/O.

mod api_server;
mod class;
mod member;
mod objects;
mod pass;
mod reports;
mod roll;
#[cfg(test)]
mod samples;
mod status;
mod template;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use kube::ResourceExt;
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};
use tracing::warn;

use self::pass::{Memory, Pass};
use super::{Context, cache::Changes};

/// Some steps fall due with time alone. A pass that finds nothing to do sends no request.
const TICK: Duration = Duration::from_secs(1);
/// Lets a burst of changes make one pass.
const PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// Each group has a task of its own, so that one's slow Pods hold up no other.
pub async fn run(context: Arc<Context>) {
    let mut changes = Changes::of([context.groups.subscribe()]);
    let mut tasks = HashMap::<String, JoinHandle<()>>::new();
    loop {
        tasks.retain(|_, task| !task.is_finished());
        for name in context.groups.all().iter().map(|it| it.name_any()) {
            let start = |name: &String| tokio::spawn(tend(context.clone(), name.clone()));
            tasks.entry(name).or_insert_with_key(start);
        }
        let _ = timeout(TICK, changes.next()).await;
    }
}

/// Ends with the group, whose objects the garbage collector then removes.
async fn tend(context: Arc<Context>, name: String) {
    let mut changes = Changes::of([
        context.groups.subscribe(),
        context.classes.subscribe(),
        context.config_maps.subscribe(),
        context.secrets.subscribe(),
        context.stateful_sets.subscribe(),
        context.daemon_sets.subscribe(),
        context.pods.subscribe(),
    ]);
    let (mut memory, mut pause) = (Memory::default(), PAUSE);
    while let Some(group) = context.groups.get("", &name) {
        if group.metadata.deletion_timestamp.is_none() {
            let start = Instant::now();
            let outcome = Pass::new(&context, &group, &mut memory).run().await;
            let failure = outcome.err().filter(|it| !it.is_stale());
            (context.link.metrics).count_pass("groups", start.elapsed(), failure.is_none());
            pause = failure.map_or(PAUSE, |cause| {
                warn!("ProxyGroup {name}: {cause}");
                (pause * 2).min(LONGEST_PAUSE)
            });
        }
        sleep(pause).await;
        let _ = timeout(TICK, changes.next()).await;
    }
}
