//! The eBPF programs and their maps, seen from userspace.
//!
//! [`Datapath`] is the whole interface. Behind it, `reconcile` makes the maps and hooks match
//! the plan and the network, and `maintenance` does so again whenever the network changes.

mod capture;
mod cleanup;
mod denials;
mod doctor;
mod error;
mod expiries;
mod flow_log;
mod hooks;
mod host_ports;
mod host_routes;
mod hot_restart;
mod ids;
mod kernel;
mod local_clients;
mod maintenance;
mod network;
mod outliers;
mod owner;
mod plan;
mod privileges;
mod reconcile;
mod replica;
mod resets;
mod routing;
mod scan;
mod services;
mod socket_lb;
mod source_ports;
mod teardown;
mod tunnel;

use std::{
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

pub use capture::{Capture, forecast::Attempt};
pub use cleanup::cleanup;
pub use denials::Denials;
pub use doctor::{Finding, Level, diagnose};
pub use error::Error;
use expiries::Expiries;
use flow_log::FlowLog;
pub use flow_log::FlowLogOutput;
pub use host_routes::HostRoutes;
use kernel::FlowTable;
use maintenance::Maintenance;
pub use network::assigned_addresses;
use network::{Changes, Netlink};
pub use owner::Ownership;
pub use plan::{Options, Plan, PlannedService, PlannedTunnel};
pub use privileges::require as check_privilege;
use proxy_common::{
    flow::{Slot, Tuple},
    time::Tick,
};
pub use reconcile::FloatingLinks;
use reconcile::{Attachment, Reconciler};
pub use replica::{BackendName, ChangeRing, Exporter, Importer, Replica};
use scan::{Directory, Usage};

use crate::model::{
    pods::PodDirectory,
    status::RefusalStatus,
    traffic::{Census, Flow, ServiceReading},
};

/// Long enough for a peer's delayed ACK to arrive and be answered with an exact RST.
const RESET_LINGER: Duration = Duration::from_millis(300);

/// This network namespace's data plane. Calls block. Dropping it leaves forwarding in place.
pub struct Datapath {
    shared: Arc<Shared>,
    flow_log: Option<FlowLog>,
    _maintenance: Maintenance,
    _ownership: Ownership,
}

struct Shared {
    reconciler: Mutex<Reconciler>,
    /// Apart from the reconciler, so that a health check never waits for a reload.
    attachment: Mutex<Attachment>,
    table: FlowTable,
    pods: PodDirectory,
    /// When the last GC began.
    last_gc: Mutex<Tick>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    /// Runs a change, and publishes where it left the hooks.
    fn change<T>(&self, change: impl FnOnce(&mut Reconciler) -> T) -> T {
        let mut reconciler = lock(&self.reconciler);
        let result = change(&mut reconciler);
        *lock(&self.attachment) = reconciler.attachment();
        result
    }

    /// Scans the table, frees the ids and routes that nothing uses, and resets what has expired.
    fn collect_garbage(&self) -> Result<(), Error> {
        if lock(&self.reconciler).are_client_routes_due_for_eviction() {
            let in_use = routing::clients_in_use(&self.table)?;
            self.change(|reconciler| reconciler.evict_client_routes(&in_use))?;
        }
        let (began, now) = (Instant::now(), kernel::now());
        let last = std::mem::replace(&mut *lock(&self.last_gc), now);
        let mut expiries = Expiries::between(last, now, lock(&self.reconciler).timeouts());
        let usage = Usage::scan(&self.table, |slot| expiries.note(slot))?;
        if !self.table.owns_floating()? {
            expiries.slots.retain(|slot| !slot.flow.is_floating());
        }
        self.reset(&expiries.slots);
        self.change(|reconciler| reconciler.release_unused(usage, began))
    }

    fn directory(&self) -> Directory {
        lock(&self.reconciler).directory(self.pods.clone())
    }

    /// Tells both ends of flows that have ended.
    fn reset(&self, slots: &[Slot]) {
        if !slots.is_empty() {
            let directory = self.directory();
            let mut resets = directory.resets();
            (slots.iter()).for_each(|slot| resets.send(slot, directory.backend(slot)));
        }
    }
}

impl Datapath {
    /// Adopts the state that the previous process left here, or makes it, and attaches. `pods`
    /// names the clients of wrapped flows.
    pub fn start(
        ownership: Ownership,
        options: Options,
        plan: Plan,
        pods: PodDirectory,
    ) -> Result<Self, Error> {
        privileges::require()?;
        if options.host_network {
            local_clients::check(&local_clients::listen_ports(&plan))?;
        }
        // Subscribed first, so that no change falls between the first look and the first event.
        let changes = Changes::subscribe()?;
        let output = options.flow_log.clone();
        let (reconciler, table, log, misses) = Reconciler::start(options, plan)?;
        let shared = Arc::new(Shared {
            attachment: Mutex::new(reconciler.attachment()),
            reconciler: Mutex::new(reconciler),
            table,
            pods,
            last_gc: Mutex::new(kernel::now()),
        });
        let flow_log = match output {
            Some(output) => Some(FlowLog::start(Arc::clone(&shared), output)?),
            None => flow_log::discard(&shared).map(|()| None)?,
        };
        shared.reset(&shared.table.apply_held_resets()?);
        let maintenance = Maintenance::spawn(Arc::clone(&shared), changes, misses, log)?;
        let datapath = Self {
            shared,
            flow_log,
            _maintenance: maintenance,
            _ownership: ownership,
        };
        datapath.close_unlisted_floating().map(|()| datapath)
    }

    pub fn apply(&self, plan: Plan) -> Result<(), Error> {
        if !lock(&self.shared.reconciler).has_ids_for(&plan) {
            // The ids of Services that the last edit removed may be free by then.
            thread::sleep(reconcile::GRACE);
            self.shared.collect_garbage()?;
        }
        let mut before = lock(&self.shared.reconciler).floating_addresses();
        before.retain(|address| !plan.floating_addresses().contains(address));
        let loses_tunnel = lock(&self.shared.reconciler).has_tunnel() && plan.tunnel.is_none();
        self.shared.change(|reconciler| reconciler.apply(plan))?;
        if !before.is_empty() || loses_tunnel {
            self.close_unlisted_floating()?;
        }
        Ok(())
    }

    /// Resets the flows of the floating addresses, or of the tunnel, that the plan no longer has.
    fn close_unlisted_floating(&self) -> Result<(), Error> {
        if self.shared.table.globals()?.floating > 0 {
            let listed = lock(&self.shared.reconciler).floating_addresses();
            let has_tunnel = lock(&self.shared.reconciler).has_tunnel();
            let is_listed = |tuple: &Tuple| listed.contains(&tuple.destination.into());
            let is_unlisted = |Slot { flow, .. }: &Slot, _: &Flow| {
                let is_served = match flow.is_wrapped() {
                    true => has_tunnel,
                    false => is_listed(flow.original()),
                };
                flow.is_floating() && !(is_served && is_listed(flow.reply()))
            };
            self.close_slots(is_unlisted, false)?;
        }
        Ok(())
    }

    /// For a member of a group with floating addresses.
    pub fn replica(&self) -> Replica {
        Replica(self.shared.clone())
    }

    /// The cause, if the programs are not attached where they should be.
    pub fn health(&self) -> Result<(), String> {
        lock(&self.shared.attachment)
            .fault
            .clone()
            .map_or(Ok(()), Err)
    }

    /// The interfaces that the programs are attached to.
    pub fn interfaces(&self) -> Vec<String> {
        lock(&self.shared.attachment).interfaces.clone()
    }

    /// The size of the table, which is fixed until the next start.
    pub fn capacity(&self) -> u32 {
        self.shared.table.capacity()
    }

    /// The addresses of the default route's interface.
    pub fn default_addresses(&self) -> Vec<IpAddr> {
        Netlink::open()
            .and_then(|mut netlink| netlink.default_addresses())
            .unwrap_or_else(|error| {
                tracing::warn!("cannot find this namespace's addresses: {error}");
                Vec::new()
            })
    }

    pub fn readings(&self) -> Result<Vec<ServiceReading>, Error> {
        let owns_floating = self.shared.table.owns_floating()?;
        lock(&self.shared.reconciler).readings(owns_floating)
    }

    /// Scans the table. A UDP flow is busy if it carried a packet within `udp_window`.
    pub fn census(&self, udp_window: Duration) -> Result<Census, Error> {
        let counts = scan::count(&self.shared.table, udp_window)?;
        // Arrivals are read last, so a flow that the scan missed shows as one.
        let owns_floating = self.shared.table.owns_floating()?;
        lock(&self.shared.reconciler).census(&counts, owns_floating)
    }

    /// The live flows that `pick` accepts, at most `limit`.
    pub fn flows(&self, pick: impl Fn(&Flow) -> bool, limit: usize) -> Result<Vec<Flow>, Error> {
        let (directory, now) = (self.shared.directory(), kernel::now());
        let mut flows = Vec::new();
        self.shared.table.scan_own(|_, slot| {
            if flows.len() < limit {
                flows.extend(directory.describe_live(slot, now).filter(&pick));
            }
        })?;
        Ok(flows)
    }

    /// The wrapped flows that were refused of late, the latest first.
    pub fn refusals(&self) -> Result<Vec<RefusalStatus>, Error> {
        tunnel::recent_refusals(self.shared.table.maps(), &self.shared.directory())
    }

    /// The clients that have been turned down in the last seconds, wrapped or not.
    pub fn denials(&self) -> Result<Denials, Error> {
        let mut denials = lock(&self.shared.reconciler).denials()?;
        if lock(&self.shared.reconciler).has_tunnel() {
            denials.extend(self.refusals()?);
        }
        Ok(denials)
    }

    /// Ends the flows that `pick` accepts, and returns them. Both ends of a TCP flow get a RST.
    /// With `spare_busy`, a flow that carries payload after it was picked lives on.
    pub fn close(
        &self,
        pick: impl Fn(&Flow) -> bool,
        spare_busy: bool,
    ) -> Result<Vec<Flow>, Error> {
        self.close_slots(|_, flow| pick(flow), spare_busy)
    }

    fn close_slots(
        &self,
        pick: impl Fn(&Slot, &Flow) -> bool,
        spare_busy: bool,
    ) -> Result<Vec<Flow>, Error> {
        let (directory, now, table) = (self.shared.directory(), kernel::now(), &self.shared.table);
        let mut picked = Vec::new();
        table.scan_own(|index, slot| {
            if let Some(flow) = (directory.describe_live(slot, now)).filter(|flow| pick(slot, flow))
            {
                picked.push((
                    index,
                    slot.flow.state.generation(),
                    slot.flow.last_payload,
                    flow,
                ));
            }
        })?;
        let mut resets = directory.resets();
        let mut closed = Vec::new();
        for (index, generation, last_payload, flow) in picked {
            if let Some(slot) = table.cut(index, generation, spare_busy.then_some(last_payload))? {
                resets.send(&slot, directory.backend(&slot));
                closed.push(flow);
            }
        }
        Ok(closed)
    }

    /// Refuses new flows, and resets every live TCP flow. Returns how many it reset.
    pub fn reset_all(&self) -> Result<usize, Error> {
        let refused = self.shared.change(Reconciler::refuse_new_flows);
        let reset_live = || teardown::reset_all(&self.shared.table, &self.shared.directory());
        let first = reset_live();
        if !matches!(first, Ok(0)) {
            thread::sleep(RESET_LINGER);
        }
        // A SYN that was past the check for refusal may have become a flow behind the first scan.
        let late = reset_live();
        refused?;
        Ok(first? + late?)
    }

    /// Detaches. Connections that [`Self::reset_all`] has not ended are left without a word.
    pub fn remove(&self) -> Result<(), Error> {
        self.shared.change(Reconciler::detach)?;
        if self.flow_log.is_some() {
            // UDP flows need no reset, but they are owed their last line.
            self.close(|_| true, false)?;
        }
        Ok(())
    }

    /// The lines that the flow log lacks. `None` if it is off, or the count cannot be read.
    pub fn flow_log_losses(&self) -> Option<u64> {
        Some(self.flow_log.as_ref()?.lost() + self.shared.table.globals().ok()?.lost_events)
    }

    /// Writes the flow log's last lines, and ends it.
    pub fn finish_flow_log(&self) {
        let unwritten = self.flow_log.as_ref().map_or(0, FlowLog::finish);
        if unwritten > 0 {
            tracing::warn!(unwritten, "the flow log's last lines were not taken");
        }
        // No scrape will see what the exit itself lost.
        if let Some(lost @ 1..) = self.flow_log_losses() {
            tracing::warn!(lost, "the flow log has gaps");
        }
    }
}
