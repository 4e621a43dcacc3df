//! What each lane carried. A figure means nothing if its lane dropped, repeated or bypassed traffic.

use super::{Contestant, lane::Lane};

/// Bytes towards the target, with their headers. Every lane is given the same traffic.
#[derive(Debug)]
pub struct Carried {
    pub contestant: Contestant,
    /// By the interface that faces the client.
    pub received: u64,
    /// By the interface that faces the target.
    pub sent: u64,
    /// By Outfall's own counters, with the packets that it has dropped.
    pub counted: Option<(u64, u64)>,
}

impl Carried {
    pub(super) fn by(lane: &Lane) -> Self {
        let bytes = |interface: &str, direction: &str| {
            let links = (lane.middle).exec(&format!("ip -json -stats link show {interface}"));
            let links: serde_json::Value = serde_json::from_str(&links).expect("JSON from ip");
            let count = links[0]["stats64"][direction]["bytes"].as_u64();
            count.expect("an interface's counter")
        };
        let counted = (lane.contestant == Contestant::Outfall).then(|| {
            let metrics = lane.middle.metrics();
            (
                metrics.count("outfall_bytes_total", &[("direction", "to_target")]),
                metrics.count("outfall_drops_total", &[]),
            )
        });
        Self {
            contestant: lane.contestant,
            received: bytes("in", "rx"),
            sent: bytes("out", "tx"),
            counted,
        }
    }
}
