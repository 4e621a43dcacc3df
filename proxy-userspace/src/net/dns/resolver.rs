//! One lookup, by the hosts file and resolv.conf as they are now.

use std::{
    fs,
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use hickory_resolver::{net::NetError, proto::rr::Name};
use tokio::time::Instant;

use super::{
    Found, Unresolved,
    conf::{self, Conf, Hosts},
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
    conf: Conf,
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
        let name = Name::from_ascii(host).map_err(|error| Unresolved::Failed(error.to_string()))?;
        let setup = self.setup().map_err(Unresolved::Failed)?;
        let listed = setup.listed(host, &name);
        if !listed.is_empty() {
            return Ok(Found::new(listed, FILES_TTL, None));
        }
        let dns = setup.dns.as_ref().map_err(|cause| {
            Unresolved::Failed(format!("{}: {cause}", self.resolv_conf().display()))
        })?;
        let candidates = candidates(&name, &dns.conf);
        search(&name, &candidates, last, |name| dns.servers.ask(name)).await
    }

    fn resolv_conf(&self) -> PathBuf {
        self.etc.join("resolv.conf")
    }

    /// A file that is missing or forbidden is taken as that. Any other error says nothing about it.
    fn read(&self) -> Result<Files, String> {
        let read = |path: PathBuf| match fs::read(&path) {
            Err(error)
                if !matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::PermissionDenied | ErrorKind::IsADirectory
                ) =>
            {
                Err(format!("{}: {error}", path.display()))
            }
            result => Ok(result.map_err(|error| error.to_string())),
        };
        Ok(Files {
            hosts: read(self.etc.join("hosts"))?.unwrap_or_default(),
            resolv_conf: read(self.resolv_conf())?,
        })
    }

    fn setup(&self) -> Result<Arc<Setup>, String> {
        let mut known = self.setup.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((read, setup)) = &*known
            && read.elapsed() < FILES_TTL
        {
            return Ok(setup.clone());
        }
        let files = self.read()?;
        let setup = match known.take() {
            Some((_, setup)) if setup.files == files => setup,
            _ => Arc::new(Setup::new(files)),
        };
        *known = Some((Instant::now(), setup.clone()));
        Ok(setup)
    }
}

impl Setup {
    fn new(files: Files) -> Self {
        let hosts = conf::hosts(&files.hosts);
        let text = files.resolv_conf.as_ref().map_err(String::clone);
        let dns = text.and_then(|text| Dns::new(text).map_err(|error| error.to_string()));
        Self { files, hosts, dns }
    }

    /// A name in the hosts file is never asked of DNS, in either family.
    fn listed(&self, host: &str, name: &Name) -> Vec<IpAddr> {
        let listed = self.hosts.get(&host.to_ascii_lowercase());
        let addresses = listed.cloned().unwrap_or_default();
        if addresses.is_empty() && name.is_localhost() {
            return vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        }
        addresses
    }
}

impl Dns {
    fn new(resolv_conf: &[u8]) -> Result<Self, NetError> {
        let conf = Conf::new(resolv_conf);
        let servers = Servers::new(&conf)?;
        Ok(Self { servers, conf })
    }
}
