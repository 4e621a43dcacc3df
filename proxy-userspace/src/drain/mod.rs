//! A proxy's way from SIGTERM to its exit, for the eBPF proxy and the API proxy alike.
//!
//! Kubernetes stops a Pod before every node has stopped routing to it, and whatever is open at the
//! exit is lost. So a drain holds the exit until each Service is not routed here, quiet and empty.
//!
//! With floating addresses, it also holds the exit until they have moved to another member.
//!
//! Read in this order:
//!
//! 1. `driver/signals`: a signal comes, and the proxy hands over or drains.
//! 2. `handover/`: no drain is needed if another process will adopt the datapath.
//! 3. `driver/mod`, `driver/task`: the [`Drainer`], and the loop that runs the decision.
//! 4. `decision/`: the state machine, with no I/O and no clock.
//!    **`decision/waits` answers "why does this drain wait?"**
//! 5. `evidence/`: what feeds it. Probes, witnesses, the endpoint watch and the marker.
//! 6. `driver/shutdown`, `driver/termination_message`: what is left behind at the exit.
//!
//! A drain sees the traffic only through [`FlowTable`]. What it reports is in [`crate::model::drain`].

mod decision;
mod driver;
mod evidence;
mod handover;

use std::time::Duration;

pub use decision::{Answer, HealthCheck, ServicePlan};
pub use driver::{
    CancelError, Drainer, Hook, Plan, Run, ShutdownTasks, Signalled, Signals, State, Trigger,
    termination_message,
};
pub use evidence::{DRAINING, POD_IPV4, POD_IPV6, Prober};

use crate::model::{
    floating::Departure,
    traffic::{Census, Flow},
};

/// What a drain needs of the datapath, or of the API proxy. Calls may block. An error's text goes
/// into the report, which any caller can read.
pub trait FlowTable: Send + Sync + 'static {
    fn census(&self, udp_window: Duration) -> Result<Census, String>;

    /// Resets the flows that `pick` accepts, but for those that carry payload meanwhile.
    /// Returns how many it reset.
    fn close_idle(&self, pick: &dyn Fn(&Flow) -> bool) -> Result<usize, String>;

    /// Where the floating addresses stand, if there are any. With `is_leaving`, this also has them
    /// moved. It must not block. Their flows are in the census only while this proxy owns them.
    fn departure(&self, _is_leaving: bool) -> Option<Departure> {
        None
    }
}
