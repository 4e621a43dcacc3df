//! A [`Site`] whose Service `first` has a DNS name for its target.

use std::net::IpAddr;

use outfall_tests::dns::NameServer;
use serde_json::json;

use super::*;

const NAME: &str = "db.example.test";

pub struct Named {
    pub site: Site,
    /// The echo servers at the two addresses of [`Named::targets`].
    pub servers: [Server; 2],
    dns: NameServer,
}

impl Named {
    /// The name has the first `count` of [`Named::targets`].
    pub fn start(family: Family, count: usize) -> Self {
        let site = Site::new(Outfall, [family; 2]);
        let mut named = Self {
            servers: [&site.lab.target, &site.second].map(|host| host.echo(TARGET_PORT)),
            dns: NameServer::start(&site.lab.client, Duration::from_secs(1)),
            site,
        };
        let service = Service::new("first", NAME)
            .tcp(LISTEN_PORT, TARGET_PORT)
            .udp(LISTEN_PORT, TARGET_PORT);
        let addresses = &named.targets()[..count];
        named.dns.set(NAME, addresses);
        let launch = named.dns.launch(Config::default().service(service));
        named.site.proxy.start(launch);
        named.resolve_to(addresses);
        named
    }

    pub fn targets(&self) -> [IpAddr; 2] {
        [self.site.address(Target), self.site.second_address()]
    }

    /// Changes the name's addresses, which must be in order, and waits until the proxy has them.
    #[track_caller]
    pub fn resolve_to(&self, addresses: &[IpAddr]) {
        self.dns.set(NAME, addresses);
        eventually_eq("the Service's addresses", json!(addresses), || {
            self.site.status()["addresses"].take()
        });
    }

    /// How many connections and datagrams each server has had.
    pub fn served(&self) -> [usize; 2] {
        self.servers.each_ref().map(|server| server.peers().len())
    }
}
