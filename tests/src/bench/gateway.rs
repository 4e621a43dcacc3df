//! The time and memory of the process, and of its maps.

use std::{
    thread,
    time::{Duration, Instant},
};

use serde::Serialize;

use super::{
    Contestant, Effort, Spread,
    contestants::outfall_config,
    lane::{Family::V4, LISTEN_PORT, Lane, TARGET_PORT},
    scale::{self, ManyFlows},
    workloads,
};
use crate::{Lab, PATIENCE, Proxy, Service};

const MB: f64 = 1e6;

/// Times are medians.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GatewayFigures {
    /// What "at scale" means.
    pub services: u16,
    pub flows: u32,
    pub start_ms_few: f64,
    pub start_ms_many: f64,
    /// Processor time.
    pub edit_ms: f64,
    pub edit_lost_packets: u64,
    pub scan_ms: f64,
    pub scrape_ms: f64,
    pub process_mb: f64,
    pub process_mb_many: f64,
    pub process_peak_mb: f64,
    pub idle_mb_with_maps: f64,
    /// All maps and the process, with the default table full.
    pub full_mb_with_maps: f64,
    pub bytes_per_flow: f64,
    pub idle_flows: u32,
    pub idle_core_percent: f64,
}

pub fn run(lab: &Lab, effort: Effort) -> GatewayFigures {
    let large = scale::large(lab, effort);
    let proxy = &large.middle;
    let scrape_ms = median_ms(9, || {
        elapsed(|| assert_eq!(proxy.get("/metrics").status, 200))
    });
    let scan_ms = median_ms(5, || first_scan(proxy));
    let process_mb_many = proxy.status_bytes("VmRSS") / MB;
    let flow_maps = proxy
        .maps()
        .into_iter()
        .filter(|map| 2 * map.entries >= effort.flows.into() && map.kind != LPM_TRIE);
    let bytes_per_flow = flow_maps.map(|map| map.bytes).sum::<f64>() / f64::from(effort.flows);
    drop(large);
    let (edit_ms, edit_lost_packets) = edits(lab, effort.services);

    let mut lane = Lane::empty(lab, Contestant::Outfall);
    let start_ms_many = median_ms(3, || start(&mut lane, effort.services));
    let start_ms_few = median_ms(5, || start(&mut lane, 10));
    let with_maps = |proxy: &Proxy| {
        (proxy.status_bytes("VmRSS") + proxy.maps().iter().map(|map| map.bytes).sum::<f64>()) / MB
    };
    let (process_mb, process_peak_mb) = (
        lane.middle.status_bytes("VmRSS") / MB,
        lane.middle.status_bytes("VmHWM") / MB,
    );
    let idle_mb_with_maps = with_maps(&lane.middle);

    let (_sinks, idle_flows, full) = (
        scale::sinks(lab),
        effort.flows / 10,
        effort.flows.min(262_144 - scale::SPARE_SLOTS),
    );
    start(&mut lane, 256);
    let many = ManyFlows::new(lab, &lane, 256, full);
    many.fill(lab, idle_flows);
    let busy = processor_time(&lane.middle, || thread::sleep(effort.idle));
    many.fill(lab, full);
    GatewayFigures {
        services: effort.services,
        flows: effort.flows,
        start_ms_few,
        start_ms_many,
        edit_ms,
        edit_lost_packets,
        scan_ms,
        scrape_ms,
        process_mb,
        process_mb_many,
        process_peak_mb,
        idle_mb_with_maps,
        full_mb_with_maps: with_maps(&lane.middle),
        bytes_per_flow,
        idle_flows,
        idle_core_percent: 100.0 * busy.div_duration_f64(effort.idle),
    }
}

fn median_ms(times: usize, mut measure: impl FnMut() -> Duration) -> f64 {
    Spread::of((0..times).map(|_| measure().as_secs_f64() * 1e3)).median
}

fn elapsed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Looks more often than the lab's own waits do.
fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "the gateway is stuck");
        thread::sleep(Duration::from_millis(2));
    }
}

/// From nothing attached to ready.
fn start(lane: &mut Lane, services: u16) -> Duration {
    if lane.middle.has_run() {
        lane.middle.kill();
        lane.middle.cli(&["cleanup"]).success();
    }
    let config = scale::config(lane, services).to_string();
    elapsed(|| {
        lane.middle.launch(&config);
        until(|| {
            lane.middle
                .try_get("/readyz")
                .is_some_and(|answer| answer.status == 200)
        });
    })
}

/// From the start of a drain until it knows what it waits for, which takes one scan.
fn first_scan(proxy: &Proxy) -> Duration {
    let time = elapsed(|| {
        proxy.request("POST", "/drain");
        until(|| {
            proxy.get("/drain").json()["progress"]["waiting"][0]["reason"]
                .as_str()
                .is_some_and(|reason| reason != "unknown")
        });
    });
    proxy.request("DELETE", "/drain");
    time
}

/// Changes one Service's target port again and again, while another carries datagrams.
fn edits(lab: &Lab, services: u16) -> (f64, u64) {
    let mut lane = Lane::empty(lab, Contestant::Outfall);
    let target = lane.target(V4).ip();
    let others = (2..services - 1).map(|number| {
        Service::new(&format!("service-{number}"), target).udp(LISTEN_PORT + number, TARGET_PORT)
    });
    let base = others.fold(outfall_config(&lane), crate::Config::service);
    let version = |port| {
        base.clone()
            .service(Service::new("edited", target).udp(LISTEN_PORT - 1, port))
    };
    lane.middle.start(version(1));
    let (proxy, mut traffic, mut port) = (&lane.middle, workloads::datagrams(lab, &lane, V4), 1);
    let work = median_ms(5, || {
        port += 1;
        processor_time(proxy, || {
            proxy.rewrite_config(version(port));
            until(|| {
                traffic();
                proxy.log().matches("applied the edited config").count() + 1 == usize::from(port)
            });
        })
    });
    let metrics = proxy.metrics();
    let [there, back] = ["to_target", "to_client"]
        .map(|direction| metrics.count("outfall_packets_total", &[("direction", direction)]));
    // The workload itself fails on a datagram that does not arrive. Its first gets no answer.
    (
        work,
        metrics.count("outfall_drops_total", &[]) + (there - 1 - back),
    )
}

pub(super) fn processor_time(proxy: &Proxy, during: impl FnOnce()) -> Duration {
    let before = proxy.processor_time();
    during();
    proxy.processor_time() - before
}

const LPM_TRIE: u64 = 11;
