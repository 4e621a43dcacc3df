//! Gives each group its config, and each EgressService and IngressService its ports, its Services
//! and its status.
//!
//! One pass handles all of them, in the order that keeps traffic safe:
//!
//! 1. `world`: read the `resources`, the cluster's `topology`, and the proxies' `reports`.
//! 2. `ports`: give listen ports to what each group's `policy` admits, and write the `ledger`.
//! 3. `configs`: make each group's `book` within its `room`, and write it.
//! 4. `exposure`: where the `gate` is open, queue the `writes` of the Services (`objects`, and for
//!    ingress `entrances`). Once a trial can `reach` one, its `status` says `Ready`.
//!
//! Removal goes the other way: the Services, then the config's entry, then the port.

mod book;
mod configs;
mod entrances;
mod exposure;
mod gate;
mod health_port;
mod ledger;
mod masquerade;
mod objects;
mod pass;
mod policy;
mod ports;
mod reach;
mod reports;
mod request;
mod resources;
mod room;
mod rotation;
mod runs;
mod status;
#[cfg(test)]
mod tests;
mod topology;
mod world;
mod writes;

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use self::{pass::Controller, topology::Sources};
use super::{Context, cache::Changes};
use crate::k8s::addresses::{AddressWatch, PodIps};

/// The longest time between two passes, and so the precision of every delay.
const TICK: Duration = Duration::from_secs(1);
/// After a pass it rests for twice as long, within these bounds, so that changes come in batches.
const LEAST_REST: Duration = Duration::from_millis(20);
const MOST_REST: Duration = Duration::from_millis(400);

pub async fn run(context: Arc<Context>) {
    let changed = Arc::new(Notify::new());
    let metrics = context.link.metrics.clone();
    let failed = move || metrics.count_watch_error("Pod");
    let pods = AddressWatch::start::<PodIps>(context.link.client.clone(), failed);
    let (sources, ()) = tokio::join!(Sources::start(&context), pods.listed());
    let mut pod_changes = pods.subscribe();
    let mut changes = Changes::of([
        context.egress_services.subscribe(),
        context.ingress_services.subscribe(),
        context.groups.subscribe(),
        context.classes.subscribe(),
        context.services.subscribe(),
        context.config_maps.subscribe(),
        context.pods.subscribe(),
    ]);
    let mut controller = Controller::new(context.clone(), pods, sources, changed.clone());
    loop {
        let began = Instant::now();
        let ok = controller.pass().await;
        let took = began.elapsed();
        context.link.metrics.count_pass("services", took, ok);
        let next = async {
            sleep((took * 2).clamp(LEAST_REST, MOST_REST)).await;
            tokio::select! {
                () = changes.next() => {}
                _ = pod_changes.changed() => {}
                () = changed.notified() => {}
                () = sleep(TICK) => {}
            }
        };
        tokio::select! {
            () = controller.writes.carry_out() => {}
            () = next => {}
        }
    }
}
