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
    health::{Answers, Backend},
    tables::{ListenKey, Listener, Path, PathId},
    time::Tick,
};
use socket2::{Domain, Socket, Type};

use super::{
    error::Error,
    kernel::{self, Array, Object, Raw},
    readings::endpoint,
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
    suspects: maps::HashMap<MapData, Raw<Backend>, u8>,
    answers: Array<Answers>,
    /// The backends that have an alternative, each with all the paths of its listener.
    balanced: HashMap<Backend, Arc<[PathId]>>,
    watched: HashMap<Backend, Watch>,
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
            answers: object.array("ANSWERS")?,
            balanced: HashMap::new(),
            watched: HashMap::new(),
        })
    }

    /// Why new flows should avoid it.
    pub fn fault(&self, backend: &Backend) -> Option<&str> {
        self.watched.get(backend)?.down.as_deref()
    }

    /// Takes note of the listeners that have been published.
    pub fn follow<'a>(&mut self, listeners: impl Iterator<Item = (&'a ListenKey, &'a Listener)>) {
        self.balanced.clear();
        for (key, listener) in listeners {
            let lists = [0, 1].map(|family| listener.all_paths(family));
            for paths in lists.into_iter().filter(|paths| paths.len() > 1) {
                let all: Arc<[PathId]> = paths.into();
                for path in paths {
                    let backend = Backend::new(*path, listener.target_port, key.protocol);
                    self.balanced.insert(backend, Arc::clone(&all));
                }
            }
        }
        (self.watched).retain(|backend, _| self.balanced.contains_key(backend));
    }

    /// Takes in new suspects, and moves each probe on. True if a verdict has changed.
    pub fn tend(&mut self, paths: &HashMap<PathId, Path>) -> Result<bool, Error> {
        let now = Instant::now();
        let mut has_changed = false;
        let suspects: Vec<_> = self.suspects.keys().map_while(Result::ok).collect();
        for suspect @ Raw(backend) in suspects {
            // The map may have evicted it meanwhile.
            let _ = self.suspects.remove(&suspect);
            if self.balanced.contains_key(&backend) && !self.watched.contains_key(&backend) {
                has_changed |= self.suspect(backend, paths, now)?;
            }
        }

        let probes = self.watched.values().filter(|watch| watch.probe.is_some());
        let mut room = MOST_PROBES.saturating_sub(probes.count());
        let mut cleared = Vec::new();
        for (backend, watch) in &mut self.watched {
            let Some(path) = paths.get(&backend.path) else {
                continue;
            };
            let was_down = watch.down.is_some();
            if watch.probe.is_some() {
                watch.judge(now);
            } else if now < watch.due {
                continue;
            } else if watch.is_trusted || backend.protocol == Protocol::UDP {
                watch.down = None;
                cleared.push(*backend);
            } else if room > 0 {
                room -= 1;
                watch.start(path, backend, now);
            }
            if was_down != watch.down.is_some() {
                log(path, backend, watch.down.as_deref());
                has_changed = true;
            }
        }
        for backend in cleared {
            self.watched.remove(&backend);
            let record = self.answers.get(backend.record())?;
            let record = Answers {
                unanswered: 0,
                ..record
            };
            self.answers.set(backend.record(), &record)?;
        }
        Ok(has_changed)
    }

    /// True if it is avoided at once.
    fn suspect(
        &mut self,
        backend: Backend,
        paths: &HashMap<PathId, Path>,
        now: Instant,
    ) -> Result<bool, Error> {
        let mut watch = Watch {
            down: None,
            probe: None,
            due: now,
            is_trusted: false,
        };
        if backend.protocol == Protocol::UDP {
            if self.answers.get(backend.record())?.unanswered == 0
                || !self.does_another_answer(backend)?
            {
                return Ok(false);
            }
            let fault = format!("UDP port {} does not answer", backend.port.get());
            log(&paths[&backend.path], &backend, Some(&fault));
            (watch.down, watch.due) = (Some(fault), now + UDP_TIME);
        }
        self.watched.insert(backend, watch);
        Ok(backend.protocol == Protocol::UDP)
    }

    fn does_another_answer(&self, backend: Backend) -> Result<bool, Error> {
        for &path in self.balanced[&backend]
            .iter()
            .filter(|it| **it != backend.path)
        {
            let last = self
                .answers
                .get(Backend { path, ..backend }.record())?
                .last_answer;
            if last != Tick::default() && kernel::now().since(last).duration() < UDP_TIME {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Watch {
    fn start(&mut self, path: &Path, backend: &Backend, now: Instant) {
        match dial(path, backend) {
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
fn dial(path: &Path, backend: &Backend) -> io::Result<Socket> {
    let target = endpoint(path.target, backend.port);
    let socket = Socket::new(
        Domain::for_address(target),
        Type::STREAM.nonblocking(),
        None,
    )?;
    if let Some(name) = routing::via(path) {
        socket.bind_device(Some(name.as_bytes()))?;
    }
    socket.bind(&SocketAddr::new(path.source.into(), 0).into())?;
    match socket.connect(&target.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

fn log(path: &Path, backend: &Backend, fault: Option<&str>) {
    let target = endpoint(path.target, backend.port);
    match fault {
        Some(fault) => tracing::warn!(%target, "avoiding a target address: {fault}"),
        None => tracing::info!(%target, "using a target address again"),
    }
}
