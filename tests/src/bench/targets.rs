//! The project's targets, held against one run.

use serde::Serialize;

use super::{
    Contestant::{self, Build, Haproxy, Nftables, Outfall, Routing, Wire},
    GatewayFigures, Race, Results,
    mixed::{ALL_FLOWS, BUSY_FLOWS, CORES_PACKETS, CROWDED, FOREIGN, REUSED},
    race::{BULK, CONNECTION, MEDIAN, PACKET, TAIL},
};

/// The chart's default memory request, 218 MiB.
const CHART_REQUEST_MB: f64 = 228.0;

#[derive(Serialize)]
pub struct Target {
    pub measure: String,
    pub figure: f64,
    pub bound: f64,
    /// Whether the bound is a least value, and not a greatest.
    pub least: bool,
    pub met: bool,
}

pub(super) fn under(measure: impl ToString, figure: f64, bound: f64) -> Target {
    Target {
        measure: measure.to_string(),
        figure,
        bound,
        least: false,
        met: figure <= bound,
    }
}

pub(super) fn over(measure: impl ToString, figure: f64, bound: f64) -> Target {
    Target {
        least: true,
        met: figure >= bound,
        ..under(measure, figure, bound)
    }
}

fn cost(race: &Race, contestant: Contestant) -> f64 {
    race.entry(contestant)
        .map_or(f64::NAN, |entry| entry.over_wire.median)
}

fn whole(race: &Race, contestant: Contestant) -> f64 {
    race.entry(contestant)
        .map_or(f64::NAN, |entry| entry.whole.median)
}

pub fn check(results: &Results) -> Vec<Target> {
    let mixed = results.mixed.iter().flat_map(of_mixed);
    let gateway = results.gateway.iter().flat_map(of_gateway);
    let one_flow = results.one_flow.iter().flat_map(of_one_flow);
    mixed.chain(gateway).chain(one_flow).collect()
}

fn of_mixed(race: &Race) -> Vec<Target> {
    let name = |ratio: &str| format!("{}, {}: {ratio}", race.measure, race.family);
    let bound = match race.measure.as_str() {
        BUSY_FLOWS => 0.2,
        ALL_FLOWS => 0.3,
        REUSED => 0.25,
        CROWDED => 0.5,
        FOREIGN => 0.1,
        // Where even the wire gains less from a second core, the machine allows no more.
        CORES_PACKETS => {
            let bound = whole(race, Wire).min(1.8);
            return vec![over(name("rate ÷ one core's"), whole(race, Outfall), bound)];
        }
        _ => return Vec::new(),
    };
    let ratio = race.entry(Outfall).and_then(|entry| entry.over_nftables);
    let ratio = ratio.map_or(f64::NAN, |ratio| ratio.median);
    let mut targets = vec![under(name("cost ÷ nftables'"), ratio, bound)];
    for entry in &race.entries {
        if race.measure == BUSY_FLOWS && matches!(entry.contestant, Build(_)) {
            let measure = name(&format!("cost ÷ {}'s", entry.contestant.name()));
            targets.push(under(
                measure,
                cost(race, Outfall) / entry.over_wire.median,
                1.1,
            ));
        }
    }
    targets
}

fn of_gateway(gateway: &GatewayFigures) -> Vec<Target> {
    vec![
        under("bytes for a flow", gateway.bytes_per_flow, 250.0),
        under(
            "editing one Service at scale, ms of work",
            gateway.edit_ms,
            100.0,
        ),
        under(
            "packets lost to that edit",
            gateway.edit_lost_packets as f64,
            0.0,
        ),
        under("a drain's scan at scale, ms", gateway.scan_ms, 1000.0),
        under("a scrape at scale, ms", gateway.scrape_ms, 100.0),
        under(
            "proxy with a full default table, MB",
            gateway.full_mb_with_maps,
            CHART_REQUEST_MB,
        ),
        under(
            format!("idle with {} flows, % of a core", gateway.idle_flows),
            gateway.idle_core_percent,
            0.5,
        ),
    ]
}

fn of_one_flow(race: &Race) -> Vec<Target> {
    let name = |ratio: &str| format!("one flow, {}, {}: {ratio}", race.measure, race.family);
    let costs = || {
        vec![
            under(
                name("cost ÷ nftables'"),
                cost(race, Outfall) / cost(race, Nftables),
                0.25,
            ),
            under(
                name("cost ÷ routing's"),
                cost(race, Outfall) / cost(race, Routing),
                1.0,
            ),
        ]
    };
    match race.measure.as_str() {
        PACKET => costs(),
        CONNECTION => {
            let rate = over(
                name("rate ÷ HAProxy's"),
                whole(race, Haproxy) / whole(race, Outfall),
                1.8,
            );
            costs().into_iter().chain([rate]).collect()
        }
        BULK => vec![over(
            name("rate ÷ the wire's"),
            whole(race, Outfall) / whole(race, Wire),
            0.95,
        )],
        MEDIAN | TAIL => {
            let peers = race
                .entries
                .iter()
                .filter(|entry| entry.contestant.translates() && entry.contestant != Outfall);
            let best = peers
                .map(|entry| entry.over_wire.median)
                .fold(f64::INFINITY, f64::min);
            vec![under(
                name("added ÷ the best NAT's"),
                cost(race, Outfall) / best,
                1.0,
            )]
        }
        _ => Vec::new(),
    }
}
