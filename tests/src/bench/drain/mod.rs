//! What one drain costs in a large cluster.
//!
//! The proxy is real. The API server, the witnesses and the ClusterIPs are a simulated `world`,
//! reached over a lab's links.

mod api;
mod objects;
mod server;
mod store;
mod world;

use std::{
    fmt::Write,
    fs, thread,
    time::{Duration, Instant},
};

pub use api::ApiServer;
use serde::Serialize;
use serde_json::json;
pub use store::{Requests, Store};
pub use world::World;

use super::{gateway::processor_time, report};
use crate::eventually;

const MB: f64 = 1e6;
/// The most time from the last node's clearing to the end of the drain.
const TARGET_SECONDS: f64 = 10.0;

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Size {
    pub nodes: u32,
    pub services: u32,
    /// Each node applies the marker this late, and up to a second later still.
    pub stall_seconds: u64,
}

pub const SIZES: [Size; 7] = [
    Size::of(50, 10),
    Size::of(500, 100),
    Size::of(2500, 500),
    Size::of(5000, 10),
    Size::of(50, 1000),
    Size::of(5000, 1000),
    Size {
        stall_seconds: 15,
        ..Size::of(5000, 1000)
    },
];

impl Size {
    pub const fn of(nodes: u32, services: u32) -> Self {
        Self {
            nodes,
            services,
            stall_seconds: 0,
        }
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub size: Size,
    /// As the simulated parts counted them.
    pub api: Requests,
    pub witness_calls: usize,
    pub probes: usize,
    pub seconds: f64,
    pub seconds_after_last_node: f64,
    pub cpu_seconds: f64,
    pub resident_mb_before: f64,
    pub resident_mb_peak: f64,
}

/// Drains an unused proxy with the default settings. Panics unless every node has confirmed.
pub fn measure(size: Size) -> Figures {
    let stall = Duration::from_secs(size.stall_seconds);
    let lag = |n| stall + Duration::from_secs(1) * (n + 1) / size.nodes;
    let mut lags: Vec<_> = (0..size.nodes).map(lag).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut lags);
    let world = World::new(lags, size.services, json!({}));
    let (proxy, store) = (&world.proxy, world.store());
    store.state().requests = Requests::default();
    // The peak so far is that of loading the programs.
    let clear_refs = format!("/proc/{}/clear_refs", proxy.process().id());
    fs::write(clear_refs, "5").expect("reset the peak of the gateway's memory");
    let resident = proxy.status_bytes("VmRSS");

    let start = Instant::now();
    let drain = world.drain();
    let cpu = processor_time(proxy, || {
        // So that the withdrawals come one by one, as events.
        eventually("the slices are watched", || {
            store.state().watched.contains("endpointslices")
        });
        world.withdraw();
        // The drain's own deadline bounds this.
        while !drain.is_answered() {
            thread::sleep(Duration::from_millis(5));
        }
    });
    let (end, report) = (Instant::now(), drain.response().json());
    assert_eq!(report["outcome"], "safe", "{report}");
    assert_eq!(
        report["nodes"]["confirmed"]["count"], size.nodes,
        "{report}"
    );
    eventually("the marker is deleted", || world.marker_slices().is_empty());

    let api = store.state().requests;
    let nodes = world.nodes();
    assert_eq!(nodes.confirmed.len(), size.nodes as usize);
    let last_cleared = *nodes.markers.values().max().expect("a marker") + lag(size.nodes - 1);
    assert!(
        last_cleared < end,
        "the drain ended before the last node cleared"
    );
    Figures {
        size,
        api,
        witness_calls: nodes.witness_calls,
        probes: nodes.probes,
        seconds: (end - start).as_secs_f64(),
        seconds_after_last_node: (end - last_cleared).as_secs_f64(),
        cpu_seconds: cpu.as_secs_f64(),
        resident_mb_before: resident / MB,
        resident_mb_peak: proxy.status_bytes("VmHWM") / MB,
    }
}

pub fn markdown(all: &[Figures]) -> String {
    let profile = if cfg!(debug_assertions) {
        "dev"
    } else {
        "release"
    };
    let mut text = format!(
        "{}, {profile} profile. The API server and the witnesses are simulated.\n\n\
         | nodes | Services | stall | API requests | read | witness calls | probes | \
         memory, before and peak | CPU | drain | after the last node |\n{}|\n",
        report::machine(),
        "|---".repeat(11),
    );
    for it in all {
        let _ = writeln!(
            text,
            "| {} | {} | {} s | {} | {:.1} MB | {} | {} | {:.0}, {:.0} MB | {:.1} s | {:.1} s | {:.1} s |",
            it.size.nodes,
            it.size.services,
            it.size.stall_seconds,
            it.api.total(),
            it.api.bytes_served as f64 / MB,
            it.witness_calls,
            it.probes,
            it.resident_mb_before,
            it.resident_mb_peak,
            it.cpu_seconds,
            it.seconds,
            it.seconds_after_last_node,
        );
    }
    let is_met = (all.iter()).all(|figures| figures.seconds_after_last_node < TARGET_SECONDS);
    let verdict = if is_met { "met" } else { "MISSED" };
    text + &format!("\nUnder {TARGET_SECONDS} s after the last node: {verdict}.\n")
}
