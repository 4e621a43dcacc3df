//! The chart in use: installing, upgrading and removing a release.

mod budget;
mod confinement;
mod liveness;
mod memory;
mod nodes;
mod privileges;
mod quick_start;
mod uninstall;
mod upgrade;

use std::{fs, net::SocketAddr, os::unix::fs::symlink};

use outfall_tests::{
    Load,
    cluster::{Cluster, chart},
    traffic::RunningLoad,
};

/// Short and long connections from a Pod on each node.
pub fn load_from_both_nodes(cluster: &Cluster, to: SocketAddr) -> [RunningLoad; 2] {
    let load = Load {
        per_second: Some(100),
        long: 4,
        ..Load::to(to)
    };
    [0, 1].map(|node| load.start_in(cluster.client(node)))
}

/// Stops the loads, and returns how many connections they lost.
pub fn losses(loads: [RunningLoad; 2]) -> u64 {
    let all_stats = loads.map(RunningLoad::stop);
    eprintln!("{all_stats:?}");
    assert!(all_stats.iter().all(|stats| stats.completed > 0));
    all_stats.iter().map(|stats| stats.lost).sum()
}

/// The shell blocks under a manual's heading of the second level.
pub fn shell_blocks<'a>(manual: &'a str, heading: &str) -> Vec<&'a str> {
    let mut sections = manual.split("\n## ");
    let section = sections.find(|section| section.lines().next() == Some(heading));
    let starts = section.expect("such a heading").split("```sh\n").skip(1);
    starts.filter_map(|rest| rest.split("```").next()).collect()
}

/// Puts the packaged chart where the manuals say it is.
pub fn link_dist(cluster: &Cluster) {
    fs::create_dir(cluster.directory().join("target")).unwrap();
    let dist = cluster.directory().join("target/dist");
    symlink(chart().parent().unwrap(), dist).unwrap();
}
