//! Heartbeats on their way: lost, late and out of order.

use std::time::Duration;

use fastrand::Rng;

use super::{TICK, index, world::World};
use crate::floating::election::Advert;

pub const MOST_HOSTS: usize = 5;

#[derive(Default)]
pub struct Network {
    /// The chance that a heartbeat is lost, and how late one may be, until `stormy_until`.
    pub storm: (f64, Duration),
    pub stormy_until: Duration,
    /// Until when nothing passes from one host to another. Each may still reach the clients.
    pub blocked_until: [[Duration; MOST_HOSTS]; MOST_HOSTS],
    /// When a heartbeat was last lost outside a storm.
    lost_at: [[Duration; MOST_HOSTS]; MOST_HOSTS],
    counter: u64,
}

struct Datagram {
    from: usize,
    /// A session is named by the time at which its process started.
    stamp: (Duration, u64),
    echo: Option<Duration>,
    advert: Advert,
    arrives_at: Duration,
}

/// A process's socket, with the rules of `Heartbeats`, which is too slow for so many messages.
pub struct Inbox {
    pub session: Duration,
    heard: [Option<(Duration, u64)>; MOST_HOSTS],
    datagrams: Vec<Datagram>,
}

impl Inbox {
    pub fn new(session: Duration) -> Self {
        Self {
            session,
            heard: [None; MOST_HOSTS],
            datagrams: Vec::new(),
        }
    }
}

impl Network {
    /// `None` if it is lost. Outside a storm, too few are lost or late for a false alarm.
    fn delay(&mut self, rng: &mut Rng, now: Duration, from: usize, to: usize) -> Option<Duration> {
        if now < self.stormy_until {
            let (loss, longest) = self.storm;
            return (rng.f64() >= loss).then(|| TICK + longest.mul_f64(rng.f64().powi(3)));
        }
        if rng.u8(..20) == 0 && now > self.lost_at[from][to] + 25 * TICK {
            self.lost_at[from][to] = now;
            return None;
        }
        Some(TICK * rng.u32(1..=2))
    }
}

impl World {
    pub fn reaches(&self, from: usize, to: usize) -> bool {
        self.now >= self.network.blocked_until[from][to]
            && self.now >= self.hosts[from].cut_off_until
            && self.now >= self.hosts[to].cut_off_until
    }

    pub fn broadcast(&mut self, from: usize, advert: &Advert) {
        for peer in self.election(from).peers() {
            self.send(from, index(peer), advert.clone(), None);
        }
    }

    fn send(&mut self, from: usize, to: usize, advert: Advert, challenge: Option<Duration>) {
        let delay = self.network.delay(&mut self.rng, self.now, from, to);
        let Some(delay) = delay.filter(|_| self.reaches(from, to)) else {
            return;
        };
        self.network.counter += 1;
        let (counter, arrives_at) = (self.network.counter, self.now + delay);
        let inbox = &self.process(from).inbox;
        let datagram = Datagram {
            from,
            stamp: (inbox.session, counter),
            echo: challenge.or(inbox.heard[to].map(|(session, _)| session)),
            advert,
            arrives_at,
        };
        if let Some(process) = &mut self.hosts[to].process {
            let queue = &mut process.inbox.datagrams;
            let place = queue.partition_point(|other| other.arrives_at <= arrives_at);
            queue.insert(place, datagram);
        }
    }

    pub fn receive(&mut self, me: usize) {
        let now = self.now;
        loop {
            let process = self.process(me);
            let (inbox, election) = (&mut process.inbox, &mut process.election);
            if (inbox.datagrams.first()).is_none_or(|next| next.arrives_at > now) {
                return;
            }
            let datagram = inbox.datagrams.remove(0);
            let (from, (session, _)) = (datagram.from, datagram.stamp);
            let (sender, last) = (super::address(from), inbox.heard[from]);
            let is_peer = election.members.contains(&sender) || election.peers().contains(&sender);
            if !is_peer || Some(datagram.stamp) <= last {
                continue;
            }
            if last.is_some_and(|last| last.0 == session) || datagram.echo == Some(inbox.session) {
                inbox.heard[from] = Some(datagram.stamp);
                process.has_news |= election.hear(now, sender, datagram.advert);
            } else {
                let advert = election.advert().clone();
                self.send(me, from, advert, Some(session));
            }
        }
    }
}
