//! The thread that reads all Pods' taps, a few packets from each in turn.

use std::{
    io::{self, Read, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};
use tracing::{debug, warn};

use super::{hosts::Hosts, packets::Interceptor, tap::Tap};
use crate::datapath::lock;

/// Packets from one Pod before the next has its turn. The kernel drops what a flood adds.
const TURN: usize = 8;
/// The longest IPv6 packet.
const MAX_PACKET: usize = 40 + u16::MAX as usize;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// A Pod whose answers are held.
pub struct Client {
    pub tap: Tap,
    /// `None` once it has been let go, which the thread may learn a moment later.
    pub state: Mutex<Option<State>>,
}

pub struct State {
    pub interceptor: Interceptor,
    pub hosts: Hosts,
    /// Whether the log has said that answers are withheld, since the last upkeep.
    pub has_warned: bool,
}

pub struct Server {
    clients: Arc<Mutex<Vec<Arc<Client>>>>,
    /// A byte makes the thread read `clients` again, and closing it ends the thread.
    wake: UnixStream,
    thread: JoinHandle<()>,
}

impl Server {
    pub fn start() -> io::Result<Self> {
        let (wake, woken) = UnixStream::pair()?;
        wake.set_nonblocking(true)?;
        let clients = Arc::<Mutex<Vec<Arc<Client>>>>::default();
        let shared = clients.clone();
        let thread = thread::Builder::new().name("names".into());
        Ok(Self {
            thread: thread.spawn(move || run(&shared, &woken))?,
            clients,
            wake,
        })
    }

    pub fn serve<'a>(&self, clients: impl Iterator<Item = &'a Arc<Client>>) {
        *lock(&self.clients) = clients.cloned().collect();
        // If the socket is full, the thread has been woken already.
        let _ = (&self.wake).write(&[0]);
    }

    pub fn is_running(&self) -> bool {
        !self.thread.is_finished()
    }
}

fn run(shared: &Mutex<Vec<Arc<Client>>>, mut woken: &UnixStream) {
    let mut buffer = vec![0; MAX_PACKET];
    loop {
        let clients = lock(shared).clone();
        let taps = clients.iter().map(|client| client.tap.as_fd());
        let mut fds: Vec<PollFd> = (taps.chain([woken.as_fd()]))
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        let is_ready = |fd: &PollFd| fd.any().unwrap_or(true);
        while !is_ready(&fds[clients.len()]) {
            match poll(&mut fds, PollTimeout::NONE) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => {
                    warn!("cannot wait for DNS answers: {error}");
                    thread::sleep(PAUSE_AFTER_ERROR);
                }
            }
            for (client, _) in clients.iter().zip(&fds).filter(|(_, fd)| is_ready(fd)) {
                client.take_turn(&mut buffer);
            }
        }
        if matches!(woken.read(&mut buffer), Ok(0)) {
            return;
        }
    }
}

impl Client {
    fn take_turn(&self, buffer: &mut [u8]) {
        for _ in 0..TURN {
            let Some(packet) = self.tap.receive(buffer) else {
                return;
            };
            let mut state = lock(&self.state);
            let Some(State {
                interceptor,
                hosts,
                has_warned,
            }) = &mut *state
            else {
                continue;
            };
            let passed = interceptor.receive(packet, Instant::now(), &mut |answer| {
                let recorded = hosts.record(answer);
                if let Err(error) = &recorded
                    && !std::mem::replace(has_warned, true)
                {
                    warn!(names = ?answer.names.first(), "withholding a DNS answer: {error}");
                }
                recorded.is_ok()
            });
            if let Some((to, packet)) = passed
                && let Err(error) = self.tap.loopback.send(to, &packet)
            {
                debug!("cannot hand a DNS answer to {to}: {error}");
            }
        }
    }
}
