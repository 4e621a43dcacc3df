//! One lookup, by the hosts file and resolv.conf as they are now.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use hickory_resolver::{
    Hosts,
    net::NetError,
    proto::{
        op::Query,
        rr::{Name, RecordType},
    },
    system_conf::parse_resolv_conf,
};
use tokio::time::Instant;

use super::{
    Found, Unresolved,
    search::{candidates, search},
    servers::Servers,
};

/// How long the files are trusted, and with them an answer from the hosts file.
const FILES_TTL: Duration = Duration::from_secs(5);

/// It reads nothing until a name is looked up.
pub struct Resolver {
    etc: PathBuf,
    setup: Mutex<Option<(Instant, Arc<Setup>)>>,
}

#[derive(PartialEq)]
struct Files {
    hosts: Vec<u8>,
    resolv_conf: Result<Vec<u8>, String>,
}

struct Setup {
    files: Files,
    hosts: Hosts,
    dns: Result<Dns, String>,
}

struct Dns {
    servers: Servers,
    search: Vec<Name>,
    ndots: usize,
}

impl Resolver {
    pub fn system() -> Self {
        Self::with_files_in(Path::new("/etc"))
    }

    /// Reads `hosts` and `resolv.conf` from this folder.
    pub fn with_files_in(etc: &Path) -> Self {
        Self {
            etc: etc.into(),
            setup: Mutex::default(),
        }
    }

    /// The addresses of `host`, IPv4 first, and never none. An address stands for itself.
    pub async fn addresses(&self, host: &str) -> Result<Vec<IpAddr>, Unresolved> {
        match host.parse() {
            Ok(address) => Ok(vec![address]),
            Err(_) => Ok(self.look_up(host, None).await?.addresses),
        }
    }

    pub(super) async fn look_up(
        &self,
        host: &str,
        last: Option<&Found>,
    ) -> Result<Found, Unresolved> {
        let name = Name::from_ascii(host).map_err(|it| Unresolved::Failed(it.to_string()))?;
        let setup = self.setup();
        let listed = setup.listed(&name);
        if !listed.is_empty() {
            return Ok(Found::new(listed, FILES_TTL, None));
        }
        let dns = setup.dns.as_ref().map_err(|cause| {
            Unresolved::Failed(format!("{}: {cause}", self.resolv_conf().display()))
        })?;
        let candidates = candidates(&name, &dns.search, dns.ndots);
        search(&candidates, last, |name| dns.servers.ask(name)).await
    }

    fn resolv_conf(&self) -> PathBuf {
        self.etc.join("resolv.conf")
    }

    fn setup(&self) -> Arc<Setup> {
        let mut known = self.setup.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((read, setup)) = &*known
            && read.elapsed() < FILES_TTL
        {
            return setup.clone();
        }
        let files = Files {
            hosts: fs::read(self.etc.join("hosts")).unwrap_or_default(),
            resolv_conf: fs::read(self.resolv_conf()).map_err(|it| it.to_string()),
        };
        let setup = match known.take() {
            Some((_, setup)) if setup.files == files => setup,
            _ => Arc::new(Setup::new(files)),
        };
        *known = Some((Instant::now(), setup.clone()));
        setup
    }
}

impl Setup {
    fn new(files: Files) -> Self {
        let mut hosts = Hosts::default();
        // Text in memory can fail only by not being UTF-8.
        let _ = hosts.read_hosts_conf(String::from_utf8_lossy(&files.hosts).as_bytes());
        let text = files.resolv_conf.as_ref().map_err(String::clone);
        let dns = text.and_then(|text| Dns::new(text).map_err(|it| it.to_string()));
        Self { files, hosts, dns }
    }

    /// A name in the hosts file is never asked of DNS, in either family.
    fn listed(&self, name: &Name) -> Vec<IpAddr> {
        let mut addresses = Vec::new();
        for kind in [RecordType::A, RecordType::AAAA] {
            let query = Query::query(name.clone(), kind);
            if let Some(lookup) = self.hosts.lookup_static_host(&query) {
                addresses.extend(lookup.answers().iter().filter_map(|it| it.data.ip_addr()));
            }
        }
        if addresses.is_empty() && name.is_localhost() {
            return vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        }
        addresses
    }
}

impl Dns {
    fn new(resolv_conf: &[u8]) -> Result<Self, NetError> {
        let (config, options) = parse_resolv_conf(resolv_conf)?;
        Ok(Self {
            search: config.search().into(),
            ndots: options.ndots,
            servers: Servers::new(&config, options)?,
        })
    }
}
