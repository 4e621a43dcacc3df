//! The Pod that the gateway runs in, and the configs that do not fit it.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use crate::{
    datapath::{self, Datapath},
    model::{Port, settings::Config},
    net::own::OwnAddresses,
};

/// The pause between two looks at the addresses, and more where a look takes long.
const PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const REST: u32 = 100;

/// The Pod's addresses and the gateway's port. Clones share the addresses.
#[derive(Clone, Debug)]
pub struct Pod {
    /// Those by which others know the Pod.
    pub ips: OwnAddresses,
    /// Those of all its interfaces.
    assigned: OwnAddresses,
    pub http_port: Option<Port>,
    /// Where only the checks are served.
    pub checks_port: Option<Port>,
}

/// A port that is valid by itself, but is one of the gateway's own. It holds the key and its value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0} is the gateway's HTTP port; choose another, or move HTTP with --listen or --checks-listen"
)]
pub struct PortClash(String);

impl Pod {
    pub fn new(ips: &[IpAddr], listen: SocketAddr) -> Self {
        let pod = Self {
            ips: ips.to_vec().into(),
            assigned: OwnAddresses::default(),
            http_port: Port::new(listen.port()),
            checks_port: None,
        };
        pod.read_assigned();
        pod
    }

    pub fn with_checks(mut self, listen: Option<SocketAddr>) -> Self {
        self.checks_port = listen.and_then(|address| Port::new(address.port()));
        self
    }

    /// Those where the gateway serves HTTP.
    pub fn ports(&self) -> Vec<Port> {
        self.http_port.into_iter().chain(self.checks_port).collect()
    }

    /// The Pod's IPs, and whatever else its interfaces have.
    pub fn own_addresses(&self) -> Vec<IpAddr> {
        [self.assigned.get(), self.ips.get()].concat()
    }

    /// Keeps the addresses current for as long as the data plane lasts. A Pod that was given no
    /// IPs has those of the default route's interface.
    pub fn follow(&self, datapath: &Arc<Datapath>) {
        let finds_ips = self.ips.get().is_empty();
        if finds_ips {
            self.ips.set(&datapath.default_addresses());
        }
        let (pod, datapath) = (self.clone(), Arc::downgrade(datapath));
        thread::spawn(move || pod.keep_current(&datapath, finds_ips));
    }

    fn keep_current(&self, datapath: &Weak<Datapath>, finds_ips: bool) {
        let mut pause = PAUSE;
        loop {
            thread::sleep(pause);
            let (began, Some(datapath)) = (Instant::now(), datapath.upgrade()) else {
                return;
            };
            if self.read_assigned() && finds_ips {
                // Between two addresses the last one stands, so that no answer goes unsigned.
                let ips = datapath.default_addresses();
                if !ips.is_empty() && self.ips.set(&ips) {
                    tracing::info!(pod_ips = ?ips, "the Pod's addresses have changed");
                }
            }
            pause = (REST * began.elapsed()).clamp(PAUSE, LONGEST_PAUSE);
        }
    }

    /// False if they cannot be read, which leaves the last ones.
    fn read_assigned(&self) -> bool {
        let assigned = datapath::assigned_addresses();
        assigned
            .map(|addresses| self.assigned.set(&addresses))
            .is_ok()
    }

    /// Only what holds for every replica alike refuses a config. What depends on the node takes
    /// one Service down.
    pub fn check(&self, config: &Config) -> Result<(), PortClash> {
        let own = self.ports();
        for (index, service) in config.services.iter().enumerate() {
            let mut ports = service
                .ports
                .iter()
                .map(|port| port.listen_port)
                .enumerate();
            if let Some((port_index, port)) = ports.find(|(_, port)| own.contains(port)) {
                let key = format!("services[{index}].ports[{port_index}].listenPort");
                let name = &service.name;
                return Err(PortClash(format!("{key}: {port} of Service \"{name}\"")));
            }
        }
        match config.floating.as_ref().map(|floating| floating.port) {
            Some(port) if own.contains(&port) => Err(PortClash(format!("floating.port: {port}"))),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_members_cannot_talk_on_an_http_port() {
        let text = "{version: v1, floating: {addresses: [192.0.2.50], members: [], keyFile: key}}";
        let config = crate::config::parse("f", text.as_bytes()).unwrap();
        let check = |http, checks| {
            let at = |port| SocketAddr::from(([127, 0, 0, 1], port));
            let pod = Pod::new(&[], at(http)).with_checks(Some(at(checks)));
            pod.check(&config).map_err(|clash| clash.to_string())
        };
        assert_eq!(check(9002, 9003), Ok(()));
        for refusal in [check(9005, 9003), check(9002, 9005)] {
            assert!(refusal.unwrap_err().starts_with("floating.port: 9005 is"));
        }
    }
}
