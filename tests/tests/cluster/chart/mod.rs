//! The chart in use: installing, upgrading and removing a release.

mod budget;
mod liveness;
mod privileges;
mod quick_start;
mod uninstall;
mod upgrade;

use std::net::SocketAddr;

use outfall_tests::{Load, cluster::Cluster, traffic::RunningLoad};

/// Short and long connections from a Pod on each node.
fn load_from_both_nodes(cluster: &Cluster, to: SocketAddr) -> [RunningLoad; 2] {
    let load = Load {
        per_second: Some(100),
        long: 4,
        ..Load::to(to)
    };
    [0, 1].map(|node| load.start_in(cluster.client(node)))
}

/// Stops the loads, and returns how many connections they lost.
fn losses(loads: [RunningLoad; 2]) -> u64 {
    let tallies = loads.map(RunningLoad::stop);
    eprintln!("{tallies:?}");
    assert!(tallies.iter().all(|tally| tally.completed > 0));
    tallies.iter().map(|tally| tally.lost).sum()
}
