//! Finds the target addresses that have stopped answering, so that new flows go to the others.
//!
//! The programs name suspects: see `proxy_common::health`. A TCP suspect is then dialled by the
//! gateway itself, and again until it answers. A UDP target cannot be probed, and may never answer
//! by design. So it is avoided only if another address does answer, and only for a time.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use aya::maps::{self, MapData};
use proxy_common::{
    address::Protocol,
    health::{BackendPort, Health},
    maps::{Backend, BackendId, Frontend, FrontendKey},
    time::Tick,
};
use socket2::{Domain, Socket, Type};

use super::{
    error::Error,
    kernel::{self, Array, Object, Raw},
    routing,
};

/// Long enough for a lost SYN to be repeated.
const PROBE_TIMEOUT: Duration = Duration::from_millis(1400);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// How long an address that has passed a probe is not suspected again.
const TRUST: Duration = Duration::from_secs(2);
const MOST_PROBES: usize = 128;
/// How long a silent UDP address is avoided, and how recent another's answer must be.
const UDP_TIME: Duration = Duration::from_secs(30);

pub struct Outliers {
    suspects: maps::HashMap<MapData, Raw<BackendPort>, u8>,
    health: Array<Health>,
    /// The backends that have an alternative, each with all the backends of its frontend.
    balanced: HashMap<BackendPort, Arc<[BackendId]>>,
    watched: HashMap<BackendPort, Watch>,
}

struct Watch {
    /// Why it is avoided.
    down: Option<String>,
    probe: Option<Socket>,
    /// When its probe has failed, or else when the next step is due.
    due: Instant,
    /// It has passed its probe.
    is_trusted: bool,
}

impl Outliers {
    pub fn open(object: &Object) -> Result<Self, Error> {
        Ok(Self {
            suspects: object.typed("SUSPECTS")?,
            health: object.array("HEALTH")?,
            balanced: HashMap::new(),
            watched: HashMap::new(),
        })
    }

    /// Why new flows should avoid it.
    pub fn fault(&self, target: &BackendPort) -> Option<&str> {
        self.watched.get(target)?.down.as_deref()
    }

    /// Takes note of the frontends that have been published.
    pub fn follow<'a>(&mut self, frontends: impl Iterator<Item = (&'a FrontendKey, &'a Frontend)>) {
        self.balanced.clear();
        for (key, frontend) in frontends {
            let lists = [0, 1].map(|family| frontend.all_backends(family));
            for backends in lists.into_iter().filter(|backends| backends.len() > 1) {
                let all: Arc<[BackendId]> = backends.into();
                for backend in backends {
                    let target = BackendPort::new(*backend, frontend.target_port, key.protocol);
                    self.balanced.insert(target, Arc::clone(&all));
                }
            }
        }
        (self.watched).retain(|target, _| self.balanced.contains_key(target));
    }

    /// Takes in new suspects, and moves each probe on. True if a verdict has changed.
    pub fn update(&mut self, backends: &HashMap<BackendId, Backend>) -> Result<bool, Error> {
        let now = Instant::now();
        let mut has_changed = false;
        let suspects: Vec<_> = self.suspects.keys().map_while(Result::ok).collect();
        for suspect @ Raw(target) in suspects {
            // The map may have evicted it meanwhile.
            let _ = self.suspects.remove(&suspect);
            if self.balanced.contains_key(&target) && !self.watched.contains_key(&target) {
                has_changed |= self.suspect(target, backends, now)?;
            }
        }

        let probes = self.watched.values().filter(|watch| watch.probe.is_some());
        let mut room = MOST_PROBES.saturating_sub(probes.count());
        let mut cleared = Vec::new();
        for (target, watch) in &mut self.watched {
            let Some(backend) = backends.get(&target.backend) else {
                continue;
            };
            let was_down = watch.down.is_some();
            if watch.probe.is_some() {
                watch.judge(now);
            } else if now < watch.due {
                continue;
            } else if watch.is_trusted || target.protocol == Protocol::UDP {
                watch.down = None;
                cleared.push(*target);
            } else if room > 0 {
                room -= 1;
                watch.start(backend, target, now);
            }
            if was_down != watch.down.is_some() {
                log(backend, target, watch.down.as_deref());
                has_changed = true;
            }
        }
        for target in cleared {
            self.watched.remove(&target);
            let record = self.health.get(target.record())?;
            let record = Health {
                unanswered: 0,
                ..record
            };
            self.health.set(target.record(), &record)?;
        }
        Ok(has_changed)
    }

    /// True if it is avoided at once.
    fn suspect(
        &mut self,
        target: BackendPort,
        backends: &HashMap<BackendId, Backend>,
        now: Instant,
    ) -> Result<bool, Error> {
        let mut watch = Watch {
            down: None,
            probe: None,
            due: now,
            is_trusted: false,
        };
        if target.protocol == Protocol::UDP {
            if self.health.get(target.record())?.unanswered == 0
                || !self.does_another_answer(target)?
            {
                return Ok(false);
            }
            let fault = format!("UDP port {} does not answer", target.port.get());
            log(&backends[&target.backend], &target, Some(&fault));
            (watch.down, watch.due) = (Some(fault), now + UDP_TIME);
        }
        self.watched.insert(target, watch);
        Ok(target.protocol == Protocol::UDP)
    }

    fn does_another_answer(&self, target: BackendPort) -> Result<bool, Error> {
        for &backend in self.balanced[&target]
            .iter()
            .filter(|other| **other != target.backend)
        {
            let last = self
                .health
                .get(BackendPort { backend, ..target }.record())?
                .last_answer;
            if last != Tick::default() && kernel::now().since(last).duration() < UDP_TIME {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Watch {
    fn start(&mut self, backend: &Backend, target: &BackendPort, now: Instant) {
        match dial(backend, target) {
            Ok(socket) => (self.probe, self.due) = (Some(socket), now + PROBE_TIMEOUT),
            // That says nothing about the target.
            Err(error) => {
                tracing::debug!("cannot probe a target: {error}");
                self.due = now + PROBE_INTERVAL;
            }
        }
    }

    fn judge(&mut self, now: Instant) {
        let Some(socket) = &self.probe else { return };
        let fault = match (socket.peer_addr(), socket.take_error()) {
            (Ok(_), _) => None,
            // It accepted the connection before it reset it.
            (_, Ok(Some(error)))
                if matches!(error.raw_os_error(), Some(libc::ECONNRESET | libc::EPIPE)) =>
            {
                None
            }
            (_, Ok(Some(error))) => Some(format!("TCP connections fail: {}", error.kind())),
            _ if now >= self.due => Some("TCP connections get no answer".to_owned()),
            _ => return,
        };
        self.is_trusted = fault.is_none();
        self.due = now
            + if self.is_trusted {
                TRUST
            } else {
                PROBE_INTERVAL
            };
        (self.probe, self.down) = (None, fault);
    }
}

/// Begins a connection by the way that flows take.
fn dial(backend: &Backend, target: &BackendPort) -> io::Result<Socket> {
    let address = backend.target.with_port(target.port);
    let socket = Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
    if let Some(name) = routing::via(backend) {
        socket.bind_device(Some(name.as_bytes()))?;
    }
    socket.bind(&SocketAddr::new(backend.source.into(), 0).into())?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

fn log(backend: &Backend, target: &BackendPort, fault: Option<&str>) {
    let target = backend.target.with_port(target.port);
    match fault {
        Some(fault) => tracing::warn!(%target, "avoiding a target address: {fault}"),
        None => tracing::info!(%target, "using a target address again"),
    }
}
