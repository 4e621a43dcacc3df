//! The cluster lab: two nodes of real Kubernetes, with the image and chart from `cargo xtask dist`.
//!
//! ```text
//! n1 10.88.0.11, Pods 10.89.1.0/24 ──┐   switch 10.88.0.1
//!                                    ├── control plane, DNS, ── outside targets
//! n2 10.88.0.12, Pods 10.89.2.0/24 ──┘   kubectl and helm
//! ```
//!
//! Each of these is a network namespace, and none has a way out. A node also has mount, process
//! and host-name namespaces of its own. All of it goes with the test process, however that ends.
//! A [`Layout`] gives a cluster more nodes, IPv6 or another Pod network.
//!
//! ```no_run
//! # use outfall_tests::{Load, TARGET_PORT, cluster::Cluster};
//! let cluster = Cluster::shared();
//! let _server = cluster.target.echo(TARGET_PORT);
//! cluster.install(&cluster.values());
//! let old = cluster.proxies();
//! let load = Load::to(cluster.front()).start_in(cluster.client(0));
//! cluster.kubectl("rollout restart daemonset");
//! assert_eq!(cluster.await_exit(&old[0], "proxy").outcome(), "safe");
//! assert_eq!(load.stop().lost, 0);
//! ```

mod cni;
mod commands;
mod control_plane;
mod images;
mod janitor;
mod layout;
mod lease;
mod node;
mod operator;
mod partner;
mod pod;
mod postgres;
mod record;
mod release;
mod site;
mod switch;
mod tools;
mod workload;

use std::time::Duration;

pub use cni::{CNI_BIN_DIR, CNI_CONF_DIR};
pub use control_plane::{ApiAccess, ApiServer};
pub use images::{BOX_IMAGE, TOOLS_IMAGE};
pub use layout::{Layout, Mode, Plugin};
pub use lease::Cluster;
pub use node::Node;
pub use operator::{OPERATOR_SELECTOR, Operator, Roles, resource};
pub use partner::Partner;
pub use pod::Pod;
pub use postgres::serve_postgres;
pub use record::Exit;
pub use release::{PROXY_SELECTOR, RELEASE, SERVICE, WITNESS_SELECTOR};
pub use switch::{Outside, lan_addresses};
pub use tools::{chart, dist};
pub use workload::{Carried, RunningWorkload, Workload};

/// How long anything in a cluster may take before it counts as never.
pub const CLUSTER_PATIENCE: Duration = Duration::from_secs(300);

/// Waits, for up to [`CLUSTER_PATIENCE`], until `look` finds something.
#[track_caller]
pub fn until_some<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    crate::wait::within(CLUSTER_PATIENCE, what, look)
}

/// Waits, for up to [`CLUSTER_PATIENCE`], until `condition` is true.
#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    until_some(what, || condition().then_some(()));
}
