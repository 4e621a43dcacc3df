//! The loop of a run. Each tick feeds the state machine, polls it and starts its actions.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{
    task::JoinSet,
    time::{Instant, MissedTickBehavior},
};

use super::Shared;
use crate::{
    drain::{
        FlowTable,
        decision::{Action, Event, TICK},
        evidence::ask_for_marker,
    },
    model::{
        ServiceName,
        traffic::{Flow, FlowProtocol},
    },
};

/// How often a run looks for health URLs that have resolved, or gained a family.
const RESOLVE_EVERY: Duration = Duration::from_millis(250);

/// Drives one run until it ends or is replaced. Its probes end with it.
pub(super) async fn drive(shared: Arc<Shared>, generation: u64) {
    let mut jobs = JoinSet::new();
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut resolved_at = Duration::ZERO;
    loop {
        ticks.tick().await;
        let began = Instant::now();
        let mut guard = shared.lock();
        let inner = &mut *guard;
        let reset_window = inner.reset_window(&shared.cluster);
        let ours = inner.generation == generation;
        let Some(current) = inner.current.as_mut().filter(|_| ours) else {
            return;
        };
        if let Some(time) = inner.end_by {
            current.cap_deadline(time);
        }
        (current.machine).allow_for_resets(inner.reset_cost, reset_window);
        if current.now() >= resolved_at + RESOLVE_EVERY {
            current.configure(&inner.plan, &shared.prober);
            resolved_at = current.now();
        }
        let service_proxy = shared.cluster.facts().service_proxy;
        current
            .machine
            .set_service_proxy(current.now(), service_proxy);
        current.sync_endpoints();
        let departure = shared.table.departure(!current.observing);
        current.machine.set_departure(departure);
        while let Some(job) = jobs.try_join_next() {
            match job {
                Ok(event) => current.machine.handle(current.now(), event),
                // The machine goes on waiting for this job, so the deadline ends the drain.
                Err(error) => tracing::error!(%error, "a job of the drain failed"),
            }
        }
        let observing = current.observing;
        for action in current.machine.poll(current.now()) {
            let (table, prober) = (shared.table.clone(), shared.prober.clone());
            match action {
                Action::Probe(probe) => jobs.spawn(async move { prober.send(probe).await }),
                Action::Call(call) => {
                    jobs.spawn(async move { Event::Called(call.id, ask_for_marker(&call).await) })
                }
                Action::Scan { udp_window } => {
                    jobs.spawn_blocking(move || Event::Scanned(table.census(udp_window)))
                }
                Action::CloseIdle(_) if observing => continue,
                Action::CloseIdle(limits) => {
                    jobs.spawn_blocking(move || Event::Closed(close_idle(&*table, &limits)))
                }
                Action::Finish(report) => return inner.finish(report),
            };
        }
        // Slow ticks back to back would leave the API's watches one read between each two.
        if began.elapsed() > TICK / 2 {
            ticks.reset_after(began.elapsed());
        }
    }
}

fn close_idle(table: &dyn FlowTable, limits: &BTreeMap<ServiceName, Duration>) -> usize {
    let pick = |flow: &Flow| {
        let limit = limits.get(&flow.service);
        flow.protocol == FlowProtocol::Tcp
            && limit.is_some_and(|limit| flow.idle_seconds >= limit.as_secs_f64())
    };
    match table.close_idle(&pick) {
        Ok(0) => 0,
        Ok(closed) => {
            tracing::info!(closed, "reset idle connections");
            closed
        }
        Err(error) => {
            tracing::warn!(%error, "cannot reset idle connections");
            0
        }
    }
}
