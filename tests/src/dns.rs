//! A DNS server whose answers a scenario edits, and the `/etc` that leads a proxy to it.

use std::{
    collections::HashMap,
    fs,
    io::{self, Read, Write},
    iter,
    net::{IpAddr, SocketAddr, TcpListener, UdpSocket},
    sync::{Arc, Mutex, Weak},
    thread,
    time::Duration,
};

use tempfile::TempDir;

use crate::{Host, Launch, wait::PAUSE};

const HEADER: usize = 12;
/// The most that UDP carries without EDNS.
const DATAGRAM: usize = 512;
const A: u8 = 1;
const CNAME: u8 = 5;
const SOA: u8 = 6;
const AAAA: u8 = 28;

/// How the server treats every question.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Answering,
    /// SERVFAIL.
    Failing,
    Refusing,
    Silent,
    /// As behind a firewall that drops UDP.
    DeafToUdp,
    /// Each answer over UDP takes so long.
    Slow(Duration),
    /// As behind a firewall that drops AAAA questions.
    DeafToIpv6,
    /// No answer over UDP is truncated, so a long one comes in fragments.
    Unbounded,
}

/// Serves port 53 of a host until it is dropped. A name that was never set is NXDOMAIN.
pub struct NameServer {
    zone: Arc<Mutex<Zone>>,
    address: IpAddr,
    etc: TempDir,
}

#[derive(Default)]
struct Zone {
    names: HashMap<String, Vec<IpAddr>>,
    aliases: HashMap<String, String>,
    ttl: u32,
    mode: Mode,
    /// Modes for the names with these endings.
    domains: Vec<(String, Mode)>,
    questions: usize,
}

impl NameServer {
    /// `ttl` is that of every answer, also a negative one. The resolv.conf is a Pod's.
    pub fn start(host: &Host, ttl: Duration) -> Self {
        Self::start_at(host, host.address(), ttl)
    }

    /// As [`NameServer::start`], at any address of the host.
    pub fn start_at(host: &Host, address: IpAddr, ttl: Duration) -> Self {
        let at = SocketAddr::new(address, 53);
        let ttl = ttl.as_secs() as u32;
        let zone = Arc::new(Mutex::new(Zone {
            ttl,
            ..Zone::default()
        }));
        let udp = host.bind_udp(at);
        let tcp = host
            .run(|| crate::when_free(|| TcpListener::bind(at)))
            .expect("listen");
        udp.set_read_timeout(Some(PAUSE)).expect("set a time-out");
        tcp.set_nonblocking(true).expect("set a flag");
        let (for_udp, for_tcp) = (Arc::downgrade(&zone), Arc::downgrade(&zone));
        thread::spawn(move || serve_udp(&udp, &for_udp));
        thread::spawn(move || serve_tcp(&tcp, &for_tcp));
        let server = Self {
            zone,
            address,
            etc: TempDir::with_prefix("outfall-etc-").expect("make a directory"),
        };
        server.write("resolv.conf", &server.resolv_conf());
        server
    }

    pub fn resolv_conf(&self) -> String {
        let search = "egress.svc.cluster.test svc.cluster.test cluster.test";
        format!(
            "search {search}\nnameserver {}\noptions ndots:5\n",
            self.address
        )
    }

    /// The folder that [`NameServer::launch`] makes `/etc`.
    pub fn etc(&self) -> &std::path::Path {
        self.etc.path()
    }

    /// Writes a file of that folder.
    pub fn write(&self, file: &str, text: &str) {
        fs::write(self.etc().join(file), text).expect("write a file");
    }

    /// A proxy that asks this server.
    pub fn launch(&self, config: impl ToString) -> Launch {
        Launch::new(config).with_etc(self.etc())
    }

    /// With no address the name exists, and its answers are empty.
    pub fn set(&self, name: &str, addresses: &[IpAddr]) {
        let names = &mut self.zone.lock().unwrap().names;
        names.insert(name.into(), addresses.into());
    }

    /// Makes a name lead to another by a CNAME record.
    pub fn alias(&self, name: &str, canonical: &str) {
        let aliases = &mut self.zone.lock().unwrap().aliases;
        aliases.insert(name.into(), canonical.into());
    }

    pub fn remove(&self, name: &str) {
        self.zone.lock().unwrap().names.remove(name);
    }

    pub fn set_mode(&self, mode: Mode) {
        self.zone.lock().unwrap().mode = mode;
    }

    /// As [`NameServer::set_mode`], for the names in one domain.
    pub fn set_mode_in(&self, domain: &str, mode: Mode) {
        let domains = &mut self.zone.lock().unwrap().domains;
        domains.push((format!(".{domain}"), mode));
    }

    /// How many have come so far, answered or not.
    pub fn questions(&self) -> usize {
        self.zone.lock().unwrap().questions
    }
}

fn serve_udp(socket: &UdpSocket, zone: &Weak<Mutex<Zone>>) {
    let mut query = [0; DATAGRAM];
    while let Some(zone) = zone.upgrade() {
        let Ok((length, peer)) = socket.recv_from(&mut query) else {
            continue;
        };
        let mut zone = zone.lock().unwrap();
        match (zone.reply(&query[..length], DATAGRAM), zone.mode) {
            (Some(reply), Mode::Slow(delay)) => {
                let socket = socket.try_clone().expect("share a socket");
                thread::spawn(move || {
                    thread::sleep(delay);
                    socket.send_to(&reply, peer)
                });
            }
            (Some(reply), _) => drop(socket.send_to(&reply, peer)),
            (None, _) => {}
        }
    }
}

fn serve_tcp(listener: &TcpListener, zone: &Weak<Mutex<Zone>>) {
    while zone.strong_count() > 0 {
        let Ok((mut stream, _)) = listener.accept() else {
            thread::sleep(PAUSE);
            continue;
        };
        let zone = zone.clone();
        thread::spawn(move || -> io::Result<()> {
            stream.set_read_timeout(Some(crate::PATIENCE))?;
            loop {
                let mut length = [0; 2];
                stream.read_exact(&mut length)?;
                let mut query = vec![0; u16::from_be_bytes(length).into()];
                stream.read_exact(&mut query)?;
                let zone = zone.upgrade().ok_or(io::ErrorKind::NotConnected)?;
                let reply = zone.lock().unwrap().reply(&query, usize::MAX);
                if let Some(reply) = reply {
                    stream
                        .write_all(&[&(reply.len() as u16).to_be_bytes(), &reply[..]].concat())?;
                }
            }
        });
    }
}

fn encode(name: &str) -> Vec<u8> {
    let label = |label: &str| [&[label.len() as u8], label.as_bytes()].concat();
    name.split('.').chain([""]).flat_map(label).collect()
}

/// Asks for a name's addresses of one family.
pub fn query(name: &str, is_ipv4: bool) -> Vec<u8> {
    let header = [0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    let kind = if is_ipv4 { A } else { AAAA };
    [&header[..], &encode(name), &[0, kind, 0, 1]].concat()
}

/// The addresses in a [`NameServer`]'s reply to a [`query`].
pub fn addresses_in(reply: &[u8]) -> Vec<IpAddr> {
    let after_name = |mut at: usize| loop {
        match reply[at] {
            0 => return at + 1,
            0xc0.. => return at + 2,
            length => at += 1 + usize::from(length),
        }
    };
    let (mut at, mut addresses) = (after_name(HEADER) + 4, Vec::new());
    while at < reply.len() {
        let fields = after_name(at);
        at = fields + 10 + usize::from(reply[fields + 9]);
        let data = &reply[fields + 10..at];
        match reply[fields + 1] {
            A => addresses.push(<[u8; 4]>::try_from(data).unwrap().into()),
            AAAA => addresses.push(<[u8; 16]>::try_from(data).unwrap().into()),
            _ => {}
        }
    }
    addresses
}

impl Zone {
    /// A reply that is longer than `limit` is truncated to its question.
    fn reply(&mut self, query: &[u8], limit: usize) -> Option<Vec<u8>> {
        self.questions += 1;
        let (mut labels, mut at) = (Vec::new(), HEADER);
        while let length @ 1.. = usize::from(*query.get(at)?) {
            labels.push(str::from_utf8(query.get(at + 1..at + 1 + length)?).ok()?);
            at += 1 + length;
        }
        let (question, kind) = (query.get(HEADER..at + 5)?, query[at + 2]);
        let name = labels.join(".");
        let next = |name: &&String| self.aliases.get(*name);
        let chain: Vec<&String> = iter::successors(Some(&name), next).collect();
        let known = self.names.get(*chain.last()?);
        let domain = self.domains.iter().find(|domain| name.ends_with(&domain.0));
        let code = match (domain.map_or(self.mode, |domain| domain.1), kind) {
            (Mode::DeafToUdp, _) if limit == DATAGRAM => return None,
            (Mode::Refusing, _) => 5,
            (Mode::Silent, _) | (Mode::DeafToIpv6, AAAA) => return None,
            (Mode::Failing, _) => 2,
            _ => known.map_or(3, |_| 0),
        };
        let record_of = |owner: usize, kind, data: &[u8]| {
            let owner = match owner {
                // A pointer to the question's name.
                0 => vec![0xc0, HEADER as u8],
                _ => encode(chain[owner]),
            };
            [
                &owner[..],
                &[0, kind, 0, 1],
                &self.ttl.to_be_bytes(),
                &[0, data.len() as u8],
                data,
            ]
            .concat()
        };
        let record = |kind, data: &[u8]| record_of(chain.len() - 1, kind, data);
        let aliases = (1..chain.len()).map(|to| record_of(to - 1, CNAME, &encode(chain[to])));
        let addresses = known.filter(|_| code == 0).into_iter().flatten();
        let answers = addresses.filter_map(|address| match (address, kind) {
            (IpAddr::V4(v4), A) => Some(record(A, &v4.octets())),
            (IpAddr::V6(v6), AAAA) => Some(record(AAAA, &v6.octets())),
            _ => None,
        });
        let mut records: Vec<_> = aliases.chain(answers).collect();
        let (mut flags, mut answers, mut authorities) = (0x85, records.len() as u8, 0);
        if records.is_empty() {
            // Two root names and five numbers, of which the last is the negative TTL.
            records.push(record(
                SOA,
                &[&[0; 18][..], &self.ttl.to_be_bytes()].concat(),
            ));
            authorities = 1;
        }
        let mut records = records.concat();
        if HEADER + question.len() + records.len() > limit && self.mode != Mode::Unbounded {
            (flags, answers, records) = (flags | 2, 0, Vec::new());
        }
        let header = [flags, 0x80 | code, 0, 1, 0, answers, 0, authorities, 0, 0];
        Some([&query[..2], &header, question, &records].concat())
    }
}
