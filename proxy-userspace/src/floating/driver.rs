//! The thread that runs the election: it sends and hears heartbeats, and renews the kernel's lease.
//!
//! A late heartbeat moves the addresses, so this thread shares no runtime, and waits for nothing else.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, SystemTime},
};

use nix::{
    poll::{PollFd, PollFlags, ppoll},
    sys::socket::{setsockopt, sockopt},
};
use ring::rand::{self, SystemRandom};
use socket2::{Domain, Socket, Type};
use tokio::sync::watch;
use tracing::{debug, info};

use super::{
    announce::Announcement,
    election::{Advert, Election, Priority, State as Standing},
    heartbeat::{Heartbeats, MAX_BYTES},
    lease::{self, clock},
    shared::{Orders, Part, Shared, State},
};
use crate::{
    datapath::{self, FloatingLinks},
    model::floating::{Announce, Rejection},
};

/// Of each of the socket's buffers. Heartbeats to dead members wait in one while ARP fails.
const BUFFER: usize = 4 << 20;
/// More datagrams than that buffer holds. It keeps a flood from holding up this member's own.
const MOST_AT_ONCE: usize = 8192;
/// Between two looks at the network, for a proxy that is no member yet.
const IDLE: Duration = Duration::from_millis(100);
/// Nothing follows the last heartbeat, so it is repeated.
const FAREWELLS: usize = 3;

struct Driver {
    shared: Arc<Shared>,
    session: u64,
    /// The socket, and where it is bound.
    socket: Option<(UdpSocket, SocketAddr)>,
    heartbeats: Option<Heartbeats>,
    next_poll: Duration,
}

/// Gives the thread's work.
pub fn prepare(shared: Arc<Shared>) -> io::Result<impl FnOnce() + Send> {
    let session = rand::generate(&SystemRandom::new()).map_err(|_| io::Error::last_os_error())?;
    let mut driver = Driver {
        shared,
        session: u64::from_ne_bytes(session.expose()),
        socket: None,
        heartbeats: None,
        next_poll: Duration::ZERO,
    };
    Ok(move || driver.run())
}

impl Driver {
    fn run(&mut self) {
        let shared = self.shared.clone();
        loop {
            // Read first. After a pause, what came during it must be heard before its time counts.
            let now = clock();
            let mut has_news = self.receive();
            while shared.bell.1.recv(&mut [0]).is_ok() {
                has_news = true;
            }
            if has_news || now >= self.next_poll {
                let mut state = shared.state();
                let stepped = self.step(now, &mut state);
                state.note(Part::Lease, stepped.err().map(|error| error.to_string()));
                if state.is_stopping {
                    break;
                }
            }
            self.sleep();
        }
        shared.announcement.send_replace(None);
        shared.orders.send_modify(|orders| orders.is_over = true);
    }

    fn sleep(&self) {
        let socket = self.socket.iter().map(|(socket, _)| socket.as_fd());
        let descriptors = socket.chain([self.shared.bell.1.as_fd()]);
        let mut waits = Vec::from_iter(descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let left = self.next_poll.saturating_sub(clock());
        let _ = ppoll(&mut waits, Some(left.into()), None);
    }

    /// True if any heartbeat had news.
    fn receive(&mut self) -> bool {
        let (Some((socket, _)), Some(heartbeats)) = (&self.socket, &mut self.heartbeats) else {
            return false;
        };
        let (mut buffer, mut has_news) = ([0; MAX_BYTES + 1], false);
        for _ in 0..MOST_AT_ONCE {
            let Ok((length, sender)) = socket.recv_from(&mut buffer) else {
                break;
            };
            let (state, from) = (&mut *self.shared.state(), sender.ip());
            let election = state.election.as_mut();
            let Some(election) = election.filter(|election| election.peers().contains(&from))
            else {
                state.reject(Rejection::Stranger);
                continue;
            };
            let (keys, port) = (&state.settings.keys, state.settings.floating.port.get());
            match heartbeats.open(keys, from, &buffer[..length]) {
                Ok(advert) => has_news |= election.hear(clock(), from, advert),
                Err(unheard) => {
                    if unheard.challenge.is_some() {
                        let answer =
                            heartbeats.seal(keys, from, election.advert(), unheard.challenge);
                        let _ = socket.send_to(&answer, (from, port));
                    }
                    (unheard.rejection.into_iter()).for_each(|rejection| state.reject(rejection));
                }
            }
        }
        has_news
    }

    fn step(&mut self, now: Duration, state: &mut State) -> Result<(), datapath::Error> {
        self.next_poll = now + IDLE;
        let (replica, links) = (self.shared.replica.clone(), self.shared.replica.links());
        let fault = self.join(now, state, &links)?;
        let is_listed = links
            .member
            .is_some_and(|me| state.settings.floating.members.contains(&me));
        let unlisted =
            (!is_listed).then(|| "floating.members lists no address of this proxy".into());
        state.facts.priority = match fault.is_some() || state.is_stopping {
            true => Priority::Unfit,
            false => state.priority,
        };
        state.note(Part::Network, unlisted.or(fault));

        let globals = replica.globals()?;
        state.flows = globals.floating.max(0) as u64;
        state.facts.last_stray_packet = lease::past(globals.last_stray_packet, now);
        let unix_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        state.facts.least_epoch = unix_time.as_millis() as u64;
        let Some(election) = &mut state.election else {
            return Ok(());
        };
        let before = election.advert().clone();
        let advert = election.poll(now, &state.facts);
        self.next_poll = election.next_poll();
        replica.set_lease(&lease::write(&election.duties().lease, now))?;
        self.give_orders(state, &links);
        if let Some(advert) = advert {
            let repeats = if state.is_stopping { FAREWELLS } else { 1 };
            (0..repeats).for_each(|_| self.send(state, &advert));
        }
        note_changes(state, &before);
        Ok(())
    }

    /// Keeps the election and the socket at this member's address. Returns what makes it unfit.
    fn join(
        &mut self,
        now: Duration,
        state: &mut State,
        links: &FloatingLinks,
    ) -> Result<Option<String>, datapath::Error> {
        let (floating, Some(me)) = (&state.settings.floating, links.member) else {
            return Ok(None);
        };
        match &mut state.election {
            Some(election) if election.member() == me => {
                election.configure(&floating.members, floating.interval);
            }
            other => {
                let left = lease::read(&self.shared.replica.lease()?, now);
                *other = Some(Election::new(
                    me,
                    &floating.members,
                    floating.interval,
                    left,
                    now,
                ));
                self.session = self.session.wrapping_add(1);
                self.heartbeats = Some(Heartbeats::new(me, self.session));
            }
        }
        let local = SocketAddr::new(me, floating.port.get());
        if self
            .socket
            .as_ref()
            .is_none_or(|(_, bound)| *bound != local)
        {
            self.socket = None;
            match bind(local) {
                Ok(socket) => self.socket = Some((socket, local)),
                Err(error) => return Ok(Some(format!("cannot use UDP {local}: {error}"))),
            }
        }
        Ok(links.fault.clone())
    }

    fn give_orders(&self, state: &State, links: &FloatingLinks) {
        let (floating, Some(election)) = (&state.settings.floating, &state.election) else {
            return;
        };
        let duties = election.duties();
        let epoch = match floating.announce {
            Announce::Route { .. } => duties.route,
            _ => duties.announce,
        };
        let announcement = epoch.map(|epoch| Announcement {
            how: floating.announce.clone(),
            addresses: links.links.clone(),
            member: election.member(),
            node: self.shared.node.clone(),
            epoch,
        });
        publish(&self.shared.announcement, announcement);
        let orders = Orders {
            local: self.socket.as_ref().map(|(_, local)| *local),
            peers: election.peers(),
            replication: duties.replication,
            pings: (duties.pings).then(|| (floating.addresses.clone(), floating.interval)),
            audit: duties.audit,
            tunnel: (state.settings.has_tunnel && duties.lease.owns)
                .then_some(state.facts.announced),
            is_over: false,
        };
        publish(&self.shared.orders, orders);
    }

    fn send(&mut self, state: &State, advert: &Advert) {
        let (Some((socket, local)), Some(heartbeats), Some(election)) =
            (&self.socket, &mut self.heartbeats, &state.election)
        else {
            return;
        };
        for peer in election.peers() {
            let datagram = heartbeats.seal(&state.settings.keys, peer, advert, None);
            if let Err(error) = socket.send_to(&datagram, (peer, local.port())) {
                debug!("cannot send a heartbeat to {peer}: {error}");
            }
        }
    }
}

fn publish<T: PartialEq>(channel: &watch::Sender<T>, new: T) {
    channel.send_if_modified(|value| std::mem::replace(value, new) != *value);
}

/// Counts and logs what a poll has changed.
fn note_changes(state: &mut State, before: &Advert) {
    let Some(election) = &mut state.election else {
        return;
    };
    if let Some(reason) = election.takeover.take() {
        *state.moves.entry(reason).or_default() += 1;
        let (reason, epoch) = (reason.as_str(), election.advert().epoch);
        info!(
            reason,
            epoch,
            flows = state.flows,
            "took the floating addresses"
        );
    }
    let own = election.advert();
    match (before.state, own.state) {
        (Standing::Owner, Standing::Yielding | Standing::Backup) => {
            info!(owner = ?own.owner, "gave the floating addresses up");
        }
        (Standing::Yielding, Standing::Backup) => {
            info!(
                flows = state.flows,
                "no longer forwarding for the floating addresses"
            );
            state.moved_flows = state.flows;
        }
        _ if (before.standby, before.in_sync) != (own.standby, own.in_sync) => {
            info!(standby = ?own.standby, in_sync = own.in_sync, "the standby has changed");
        }
        _ => {}
    }
    if own.priority > Priority::Leaving {
        state.moved_flows = 0;
    }
}

fn bind(local: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(local), Type::DGRAM.nonblocking(), None)?;
    // Refused in a user namespace, where the defaults have to do.
    let _ = setsockopt(&socket, sockopt::SndBufForce, &BUFFER);
    let _ = setsockopt(&socket, sockopt::RcvBufForce, &BUFFER);
    socket.bind(&local.into())?;
    Ok(socket.into())
}
