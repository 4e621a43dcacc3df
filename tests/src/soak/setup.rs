//! The proxy's config, as the faults change it.

use super::lanes::{CLOSING_PORT, Lane};
use crate::{Config, Lab, Service, TARGET_PORT};

/// Services that carry no lane. Each edit replaces them all, which gives a reload work to do.
const SPARES: u16 = 40;
const PORTS_EACH: u16 = 4;

/// Where the probes of each target family listen. They lead to [`TARGET_PORT`] in both protocols.
pub const PROBE_PORTS: [u16; 2] = [10_001, 10_002];
/// The same for [`CLOSING_PORT`], in TCP.
pub const CLOSING_PROBE_PORTS: [u16; 2] = [10_003, 10_004];

#[derive(Clone, Debug)]
pub struct Setup {
    pub lanes: Vec<Lane>,
    pub source_ports: u16,
    /// The table's size, and the one that the next migration gives it.
    pub tables: [u32; 2],
    /// Whether the proxy is the build with another map layout.
    pub(super) next_layout: bool,
    /// How many edits there have been.
    pub(super) edition: u16,
}

impl Setup {
    pub fn new(lanes: &[Lane], source_ports: u16, tables: [u32; 2]) -> Self {
        Self {
            lanes: lanes.to_vec(),
            source_ports,
            tables,
            next_layout: false,
            edition: 0,
        }
    }

    /// Listen ports that the two editions before this one lacked.
    pub(super) fn new_ports(&self) -> std::ops::Range<u16> {
        let first = 11_000 + self.edition % 3 * SPARES * PORTS_EACH;
        first..first + SPARES * PORTS_EACH
    }

    pub(super) fn config(&self, lab: &Lab) -> Config {
        let lanes = self.lanes.iter().map(|lane| lane.service(lab));
        let probes = [0, 1].map(|family| probe(lab, family));
        let spares = self.new_ports().step_by(PORTS_EACH.into()).map(|first| {
            let spare = Service::new(
                &format!("spare-{}-{first}", self.edition),
                lab.target.address(),
            );
            (first..first + PORTS_EACH).fold(spare, |spare, port| spare.tcp(port, TARGET_PORT))
        });
        self.config_of(lanes.chain(probes).chain(spares))
    }

    /// Only a Service with no rival may take every port and slot.
    pub fn lone_probe(&self, lab: &Lab, family: usize) -> Config {
        self.config_of([probe(lab, family)].into_iter())
    }

    fn config_of(&self, services: impl Iterator<Item = Service>) -> Config {
        let ports = format!("20000-{}", 20_000 + self.source_ports - 1);
        services
            .fold(Config::default(), Config::service)
            .set("limits.flows", self.tables[0])
            .set("limits.sourcePorts", ports)
            .set("timeouts.udp", "40s")
    }
}

fn probe(lab: &Lab, family: usize) -> Service {
    let target = [lab.target.address(), lab.target.address6()][family];
    Service::new(&format!("probe-{family}"), target)
        .tcp(PROBE_PORTS[family], TARGET_PORT)
        .udp(PROBE_PORTS[family], TARGET_PORT)
        .tcp(CLOSING_PROBE_PORTS[family], CLOSING_PORT)
}
