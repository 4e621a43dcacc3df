//! Plays the election's caller on each host, the fabric that moves the addresses, and the clients.

use std::{collections::VecDeque, time::Duration};

use fastrand::Rng;

use super::{
    TICK,
    checks::{Judge, Promise, Verdict},
    events::Event,
    host::{Host, Process},
    ms,
    network::Network,
    streams::Link,
};
use crate::{
    floating::election::{Election, Priority},
    model::floating::{Departure, Role},
};

pub struct World {
    pub now: Duration,
    pub rng: Rng,
    pub hosts: Vec<Host>,
    pub network: Network,
    pub links: Vec<Link>,
    /// How long a table takes to copy.
    pub copy_time: Duration,
    /// How long the fabric takes to move the addresses.
    pub announce_time: Duration,
    /// When each takes effect, with its host and epoch. One that has been made cannot be recalled.
    announcements: VecDeque<(Duration, usize, u64)>,
    /// Where the fabric sends the clients' packets.
    pub destination: Option<usize>,
    /// What is yet to happen, and when.
    pub agenda: Vec<(Duration, Event)>,
    pub judge: Judge,
    /// Runs after each poll, so that a control can break a rule.
    pub spoil: fn(&mut Host),
}

impl World {
    pub fn new(seed: u64, hosts: usize, promise: Promise) -> Self {
        let mut rng = Rng::with_seed(seed);
        let host = |_| Host::new(hosts, ms(rng.u64(..60_000)));
        Self {
            now: ms(1_000_000),
            hosts: (0..hosts).map(host).collect(),
            rng,
            network: Network::default(),
            links: Vec::new(),
            copy_time: TICK,
            announce_time: TICK,
            announcements: VecDeque::new(),
            destination: None,
            agenda: Vec::new(),
            judge: Judge::new(promise),
            spoil: |_| (),
        }
    }

    /// Host 0 is the owner, and host 1 its standby.
    pub fn settled(seed: u64, hosts: usize, promise: Promise) -> Self {
        let mut world = Self::new(seed, hosts, promise);
        world.settle().unwrap();
        assert_eq!(
            [Role::Owner, Role::Standby].map(|role| world.with_role(role)),
            [Some(0), Some(1)]
        );
        world
    }

    pub fn run(&mut self, time: Duration) -> Verdict {
        let end = self.now + time;
        while self.now < end {
            self.step()?;
        }
        Ok(())
    }

    pub fn run_until(&mut self, what: &str, most: Duration, is: impl Fn(&Self) -> bool) -> Verdict {
        let end = self.now + most;
        while !is(self) {
            self.require(self.now < end, || format!("waited in vain for {what}"))?;
            self.step()?;
        }
        Ok(())
    }

    pub fn election(&self, host: usize) -> &Election {
        self.hosts[host].election().expect("it has a process")
    }

    pub fn process(&mut self, host: usize) -> &mut Process {
        self.hosts[host].process.as_mut().expect("it has a process")
    }

    /// The first host that says that it has this role.
    pub fn with_role(&self, role: Role) -> Option<usize> {
        let has_role = |election: &Election| election.status().role == role;
        (self.hosts.iter()).position(|host| host.election().is_some_and(has_role))
    }

    /// Ends the process with no word to the others. The kernel keeps the lease and the flows.
    pub fn kill(&mut self, host: usize, away: Duration) {
        // If it has announced unheard, no member knows that now, so only the routers can recover.
        let expires_at = self.now + away + self.announce_time + ms(5000);
        self.agenda.push((expires_at, Event::Expire(host)));
        self.close_streams(host);
        let host = &mut self.hosts[host];
        (host.process, host.drain, host.starts_at) = (None, None, self.now + away);
    }

    /// Ends the process as `Member::leave` does.
    pub fn stop(&mut self, host: usize, away: Duration) {
        if let Some(advert) = self.hosts[host].poll(self.now, Priority::Unfit) {
            (0..3).for_each(|_| self.broadcast(host, &advert));
        }
        self.kill(host, away);
    }

    fn step(&mut self) -> Verdict {
        self.now += TICK;
        let now = self.now;
        while let Some(due) = self.agenda.iter().position(|(at, _)| *at <= now) {
            let (_, event) = self.agenda.remove(due);
            self.apply(event);
        }
        for (me, host) in self.hosts.iter_mut().enumerate() {
            if host.process.is_none() && now >= host.starts_at {
                host.start(me, now);
            }
        }
        self.note_troubles();
        // The streams have a thread of their own, which may be the first to wake from a pause.
        let are_streams_first = self.rng.bool();
        if are_streams_first {
            self.run_streams();
        }
        for me in 0..self.hosts.len() {
            if self.hosts[me].runs(now) {
                self.run_process(me)?;
            }
        }
        if !are_streams_first {
            self.run_streams();
        }
        self.move_addresses()?;
        self.send_packets()?;
        self.check_tables()?;
        self.check_shares()
    }

    fn run_process(&mut self, me: usize) -> Verdict {
        let now = self.now;
        self.receive(me);
        let priority = self.hosts[me].priority(now);
        let advert = self.hosts[me].poll(now, priority);
        (self.spoil)(&mut self.hosts[me]);
        if let Some(advert) = advert {
            self.judge.note_advert(now, me, &advert);
            self.broadcast(me, &advert);
        }
        if let Some(reason) = self.process(me).election.takeover.take() {
            self.check_takeover(me, reason)?;
        }
        self.obey_replication(me);
        self.announce(me)?;
        if self.election(me).duties().pings && self.is_ping_answered(me) {
            self.process(me).facts.last_pong = Some(now);
        }
        if let Some(away) = self.hosts[me].drain
            && let Departure::Free { .. } = self.election(me).departure(now, true, 0)
        {
            self.check_departure(me)?;
            self.stop(me, away);
        }
        Ok(())
    }

    fn announce(&mut self, me: usize) -> Verdict {
        let (process, lands_at) = (
            self.hosts[me].process.as_mut(),
            self.now + self.announce_time,
        );
        let process = process.expect("it runs");
        let wanted = process.election.duties().announce;
        let before = std::mem::replace(&mut process.announcing, wanted);
        let Some(epoch) = wanted.filter(|_| wanted != before) else {
            return Ok(());
        };
        self.announcements.push_back((lands_at, me, epoch));
        self.check_epoch(me, epoch)
    }

    /// As on a segment, the last announcement wins, whatever its epoch.
    fn move_addresses(&mut self) -> Verdict {
        let now = self.now;
        while let Some((_, me, epoch)) = self.announcements.pop_front_if(|next| next.0 <= now) {
            self.destination = Some(me);
            self.check_destination(me)?;
            if let Some(process) = &mut self.hosts[me].process
                && process.announcing == Some(epoch)
            {
                (process.facts.announced, process.has_news) = (epoch, true);
            }
        }
        Ok(())
    }

    fn is_ping_answered(&self, me: usize) -> bool {
        let answers = |other: usize| self.hosts[other].answers(self.now);
        (0..self.hosts.len())
            .any(|other| answers(other) && self.reaches(me, other) && self.reaches(other, me))
    }

    /// In each step, a client tries to open a flow.
    fn send_packets(&mut self) -> Verdict {
        let (now, Some(at)) = (self.now, self.destination) else {
            return Ok(());
        };
        let host = &mut self.hosts[at];
        let is_reached = now >= host.cut_off_until;
        if is_reached && host.forwards_known_flows(now) && !host.lease.owns {
            host.last_stray_packet = now;
        }
        let opens = is_reached && host.opens_flows(now);
        if opens {
            self.add_flow(at, now, None);
        }
        self.check_packet(at, opens)
    }
}
