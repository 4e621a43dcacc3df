//! Gives each group its config, and each EgressService and IngressService its ports, its Services
//! and its status.
//!
//! One `reconcile` handles all of them, in the order that keeps traffic safe:
//!
//! 1. `snapshot`: read the `resources`, the cluster's `topology`, and the proxies' `reports`.
//!    Then settle each group's `floating` addresses and their members, and with `agents` its tunnel
//!    and its Services' `identity`.
//! 2. `admission`: keep the requests that their group's `limits` allow. So too with `policies`.
//! 3. `ports`: get their listen ports from the `allocator`, and store it.
//! 4. `desired`: make each group's config within its `quota`, and store it.
//! 5. `publish`: once the `readiness` check passes, queue the `writes` of the Services (`objects`,
//!    their `slices`, and for ingress `external_ports`). After a `route_check`, the `status` says
//!    `Ready`. It also has the `source` that the target sees, and any `warnings`.
//!
//! Removal goes the other way: the Services, then the config's entry, then the port.

mod admission;
mod agents;
mod allocator;
mod desired;
mod external_ports;
mod floating;
mod health_port;
mod identity;
mod limits;
mod masquerade;
mod objects;
mod policies;
mod ports;
mod publish;
mod quota;
mod readiness;
mod reconcile;
mod reports;
mod request;
mod resources;
mod rotation;
mod route_check;
mod runs;
mod slices;
mod snapshot;
mod source;
mod status;
#[cfg(test)]
mod tests;
mod topology;
mod warnings;
mod writes;

pub use objects::served_by;

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::{Instant, sleep},
};

use self::{
    policies::census::{self, Findings},
    reconcile::Controller,
    topology::Sources,
};
use super::{Context, cache::Changes};
use crate::k8s::addresses::{AddressWatch, PodIps};

/// The longest time between two reconciles, and so the precision of every delay.
const RESYNC_INTERVAL: Duration = Duration::from_secs(1);
/// After a reconcile it rests for twice as long, within these bounds, so that changes come in batches.
const LEAST_REST: Duration = Duration::from_millis(20);
const MOST_REST: Duration = Duration::from_millis(400);

pub async fn run(context: Arc<Context>) {
    let (sender, findings) = watch::channel(Arc::default());
    // Its own task, so that a reconcile's writes do not hold it up.
    let mut census = JoinSet::from_iter([census::run(context.clone(), sender)]);
    tokio::select! {
        _ = census.join_next() => {}
        () = control_loop(context, findings) => {}
    }
}

async fn control_loop(context: Arc<Context>, mut findings: watch::Receiver<Arc<Findings>>) {
    let changed = Arc::new(Notify::new());
    let metrics = context.kube.metrics.clone();
    let failed = move || metrics.count_watch_error("Pod");
    let pods = AddressWatch::start::<PodIps>(context.kube.client.clone(), failed);
    let (sources, ()) = tokio::join!(Sources::start(&context), pods.listed());
    let mut pod_changes = pods.subscribe();
    let mut changes = Changes::of([
        context.egress_services.subscribe(),
        context.ingress_services.subscribe(),
        context.policies.subscribe(),
        context.cluster_policies.subscribe(),
        context.secrets.subscribe(),
        context.groups.subscribe(),
        context.classes.subscribe(),
        context.services.subscribe(),
        context.config_maps.subscribe(),
        context.pods.subscribe(),
        context.slices.subscribe(),
    ]);
    let mut controller = Controller::new(context.clone(), pods, sources, changed.clone());
    loop {
        let began = Instant::now();
        let found = findings.borrow_and_update().clone();
        let ok = controller.reconcile(&found).await;
        let took = began.elapsed();
        context.kube.metrics.count_reconcile("services", took, ok);
        let next = async {
            sleep((took * 2).clamp(LEAST_REST, MOST_REST)).await;
            tokio::select! {
                () = changes.next() => {}
                _ = pod_changes.changed() => {}
                _ = findings.changed() => {}
                () = changed.notified() => {}
                () = sleep(RESYNC_INTERVAL) => {}
            }
        };
        tokio::select! {
            () = controller.writes.run() => {}
            () = next => {}
        }
    }
}
