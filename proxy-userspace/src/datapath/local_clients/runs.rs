//! Listen ports, gathered into the ranges that rules can match.

use std::collections::BTreeSet;

use crate::{
    datapath::{Error, Plan},
    model::{Protocol, settings::Config},
};

const MAX_RUNS: usize = Config::MAX_RUNS;

pub type ListenPort = (Protocol, u16);

/// Consecutive ports of one protocol, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub protocol: Protocol,
    pub first: u16,
    pub last: u16,
}

impl Run {
    pub fn ports(self) -> impl Iterator<Item = ListenPort> {
        (self.first..=self.last).map(move |port| (self.protocol, port))
    }
}

pub fn listen_ports(plan: &Plan) -> BTreeSet<ListenPort> {
    let mappings = plan
        .services
        .iter()
        .flat_map(|planned| &planned.service.ports);
    let ports = mappings.map(|mapping| (mapping.protocol, mapping.listen_port.get()));
    ports.collect()
}

/// The kernel takes no rule for the last port.
pub fn can_be_routed(port: &ListenPort) -> bool {
    port.1 != u16::MAX
}

pub fn check(ports: &BTreeSet<ListenPort>) -> Result<(), Error> {
    if let Some((protocol, port)) = ports.iter().find(|port| !can_be_routed(port)) {
        return Err(Error::HostNetwork(format!(
            "no routing rule can match {protocol} port {port}; choose another listenPort"
        )));
    }
    match of(ports).len() {
        ..=MAX_RUNS => Ok(()),
        count => Err(Error::HostNetwork(format!(
            "the listen ports form {count} runs, over the limit of {MAX_RUNS}; number them \
             consecutively"
        ))),
    }
}

pub fn of(ports: &BTreeSet<ListenPort>) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for &(protocol, port) in ports {
        match runs.last_mut() {
            Some(run) if run.protocol == protocol && run.last + 1 == port => run.last = port,
            _ => runs.push(Run {
                protocol,
                first: port,
                last: port,
            }),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_cover_exactly_their_ports_and_none_could_be_joined() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut port = |_| {
                let protocol = [Protocol::Tcp, Protocol::Udp][random.usize(..2)];
                (protocol, random.u16(65_500..))
            };
            let ports: BTreeSet<ListenPort> = (0..40).map(&mut port).collect();
            let runs = of(&ports);
            let covered = runs.iter().flat_map(|run| run.ports());
            assert!(covered.eq(ports.iter().copied()));
            let apart = |a: Run, b: Run| a.protocol != b.protocol || b.first - a.last > 1;
            assert!(runs.windows(2).all(|pair| apart(pair[0], pair[1])));
        }
    }

    #[test]
    fn the_limit_counts_runs_and_not_ports() {
        let tcp = |count, step: u16| (1..=count).map(|n| (Protocol::Tcp, n * step)).collect();
        assert!(check(&tcp(16_384, 1)).is_ok());
        assert!(check(&tcp(128, 2)).is_ok());
        let refusal = |ports| check(&ports).unwrap_err().to_string();
        assert!(refusal(tcp(129, 2)).contains("129 runs"));
        assert!(refusal(tcp(1, 65_535)).contains("port 65535"));
    }
}
