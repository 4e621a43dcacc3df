//! A partner's site outside the cluster: its names, its servers, and a record of who sent to it.

use std::{
    collections::BTreeSet,
    io::{self, BufRead, BufReader, Write},
    net::{IpAddr, Ipv4Addr, TcpListener},
    ops::Deref,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::Value;

use super::{Cluster, Outside, serve_postgres, switch::outside_addresses};
use crate::{
    Netns, PATIENCE, Process, Server, TARGET_PORT,
    api::{Authority, Credential, provider},
    net::be_patient,
};

/// Each name under `example`, with the host of [`Partner::NETWORKS`] that it leads to.
const HOSTS: [(&str, u8); 8] = [
    ("api.partner", 10),
    ("db.partner", 11),
    ("spare.partner", 12),
    ("exact.partner", 20),
    ("*.wild.partner", 21),
    ("wild.partner", 22),
    ("edge.cdn", 23),
    ("open.partner", 200),
];
const ALIASES: [(&str, &str); 2] = [("alias.partner", "hop.cdn"), ("hop.cdn", "edge.cdn")];

/// The kernel keeps the record, so it misses no packet however busy the machine is.
const RECORD: &str = "table inet record {
    set ipv4_pairs { type ipv4_addr . ipv4_addr; flags dynamic; }
    set ipv6_pairs { type ipv6_addr . ipv6_addr; flags dynamic; }
    chain arrivals {
        type filter hook prerouting priority -500;
        iif lo accept
        icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept
        add @ipv4_pairs { ip saddr . ip daddr }
        add @ipv6_pairs { ip6 saddr . ip6 daddr }
    }
}";

/// Every host serves HTTPS, whose page is the caller's address, and echoes TCP on `TARGET_PORT`.
/// `api` also echoes UDP there. All of [`Netns`] works on it.
pub struct Partner {
    site: Outside,
    authority: Authority,
    credential: Credential,
    _https: Arc<ServerConfig>,
    _echo: Server,
}

fn ipv4(host: u8) -> Ipv4Addr {
    Ipv4Addr::new(203, 0, 113, host)
}

/// The zone `example`, for cluster DNS. No answer may be cached.
pub(super) fn zone(dual_stack: bool) -> String {
    let mut zone = "$ORIGIN example.\n$TTL 0\n@ SOA ns admin 1 0 0 0 0\n".to_owned();
    for (name, host) in HOSTS {
        let [v4, v6] = outside_addresses(ipv4(host));
        zone += &format!("{name} A {v4}\n");
        if dual_stack {
            zone += &format!("{name} AAAA {v6}\n");
        }
    }
    zone.extend(ALIASES.map(|(alias, name)| format!("{alias} CNAME {name}\n")));
    zone
}

impl Partner {
    pub const NETWORKS: [&str; 2] = ["203.0.113.0/24", "2001:db8::cb00:7100/120"];
    /// The part of them in which only `open.partner` lies.
    pub const UPPER_HALVES: [&str; 2] = ["203.0.113.128/25", "2001:db8::cb00:7180/121"];

    pub fn start(cluster: &Cluster) -> Self {
        let site = (cluster.site.switch).outside(&HOSTS.map(|(_, host)| ipv4(host)));
        site.nft(RECORD);
        let authority = Authority::new("partner");
        let credential = authority.server_named(&["*.partner.example", "*.wild.partner.example"]);
        Self {
            _https: serve_https(&site, &credential),
            _echo: site.echo(TARGET_PORT),
            site,
            authority,
            credential,
        }
    }

    /// The addresses of a name such as `api.partner`, in both families.
    #[track_caller]
    pub fn host(name: &str) -> [IpAddr; 2] {
        let found = HOSTS.iter().find(|(known, _)| *known == name);
        outside_addresses(ipv4(found.expect("a name of the partner's").1))
    }

    /// The authority behind its certificate, as PEM.
    pub fn ca(&self) -> String {
        self.authority.pem()
    }

    #[must_use = "dropping a server stops it"]
    pub fn serve_postgres(&self) -> Process {
        serve_postgres(&self.site, Some(&self.credential))
    }

    /// The source of every packet that has come for a name's addresses.
    pub fn sources_at(&self, name: &str) -> BTreeSet<IpAddr> {
        let (host, seen) = (Self::host(name), self.seen().into_iter());
        let there = seen.filter(|(_, destination)| host.contains(destination));
        there.map(|(source, _)| source).collect()
    }

    /// Each source and destination that any packet has had.
    pub fn seen(&self) -> Vec<(IpAddr, IpAddr)> {
        let listing = self.exec("nft --json list table inet record");
        let listing: Value = serde_json::from_str(&listing).expect("nft's JSON");
        let objects = listing["nftables"].as_array().into_iter().flatten();
        let elements = objects.filter_map(|object| object["set"]["elem"].as_array());
        let pair = |element: &Value| {
            serde_json::from_value(element["concat"].clone()).expect("two addresses")
        };
        elements.flatten().map(pair).collect()
    }
}

impl Deref for Partner {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.site
    }
}

/// It serves until the config is dropped, and keeps each connection until its client closes it.
fn serve_https(host: &Netns, credential: &Credential) -> Arc<ServerConfig> {
    let (certificates, key) = credential.der();
    let config = ServerConfig::builder_with_provider(provider());
    let config = config.with_safe_default_protocol_versions().expect("TLS");
    let config = config
        .with_no_client_auth()
        .with_single_cert(certificates, key);
    let config = Arc::new(config.expect("a certificate with its key"));
    let listener = host.run(|| TcpListener::bind("[::]:443")).expect("listen");
    be_patient(&listener, Duration::from_secs(1)).expect("set time-outs");
    let wanted = Arc::downgrade(&config);
    thread::spawn(move || {
        while let Some(config) = Weak::upgrade(&wanted) {
            let Ok((stream, peer)) = listener.accept() else {
                continue;
            };
            thread::spawn(move || -> io::Result<()> {
                be_patient(&stream, PATIENCE)?;
                let session = ServerConnection::new(config).map_err(io::Error::other)?;
                let mut stream = BufReader::new(StreamOwned::new(session, stream));
                let page = format!("{}\n", peer.ip().to_canonical());
                let length = page.len();
                let answer = format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n{page}");
                while let Some(line) = (&mut stream).lines().next() {
                    if line?.is_empty() {
                        stream.get_mut().write_all(answer.as_bytes())?;
                        stream.get_mut().flush()?;
                    }
                }
                Ok(())
            });
        }
    });
    config
}
