//! The Pod that the gateway runs in, and the configs that do not fit it.

use std::net::{IpAddr, SocketAddr};

use crate::model::{Port, ServiceName, Target, settings::Config};

/// The Pod's addresses and the gateway's port.
#[derive(Clone, Debug)]
pub struct Pod {
    pub ips: Vec<IpAddr>,
    pub http_port: Option<Port>,
}

/// A config that is valid by itself, but not in this Pod.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misfit {
    #[error(
        "services[{index}].ports[{port_index}].listenPort: {port} of Service \"{name}\" is the \
         gateway's HTTP port; choose another, or move HTTP with --listen"
    )]
    HttpPort {
        index: usize,
        port_index: usize,
        name: ServiceName,
        port: Port,
    },
    #[error(
        "services[{index}].target: {address} of Service \"{name}\" is this Pod's own address; \
         write the address of another host"
    )]
    OwnTarget {
        index: usize,
        name: ServiceName,
        address: IpAddr,
    },
}

impl Pod {
    pub fn new(ips: &[IpAddr], listen: SocketAddr) -> Self {
        Self {
            ips: ips.iter().map(IpAddr::to_canonical).collect(),
            http_port: Port::new(listen.port()),
        }
    }

    /// The Pod's IPs, and whatever else its interfaces have now.
    pub fn own_addresses(&self) -> Vec<IpAddr> {
        let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
        let assigned = interfaces.filter_map(|interface| {
            let address = interface.address?;
            let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
            v4.or_else(|| address.as_sockaddr_in6().map(|it| it.ip().into()))
        });
        assigned.chain(self.ips.iter().copied()).collect()
    }

    pub fn check(&self, config: &Config) -> Result<(), Misfit> {
        let own = self.own_addresses();
        for (index, service) in config.services.iter().enumerate() {
            let name = service.name.clone();
            if let Target::Address(address) = service.target
                && own.contains(&address)
            {
                return Err(Misfit::OwnTarget {
                    index,
                    name,
                    address,
                });
            }
            let mut ports = service.ports.iter().map(|it| it.listen_port).enumerate();
            if let Some((port_index, port)) = ports.find(|it| Some(it.1) == self.http_port) {
                return Err(Misfit::HttpPort {
                    index,
                    port_index,
                    name,
                    port,
                });
            }
        }
        Ok(())
    }
}
