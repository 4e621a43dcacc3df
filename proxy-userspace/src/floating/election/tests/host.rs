//! One member's machine: what its kernel holds, and the process that comes and goes.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use super::{INTERVAL, address, ms, network::Inbox};
use crate::floating::election::{Advert, Election, Facts, Priority, State, Terms};

/// A flow is named by the time at which it opened. None ever closes.
pub type Flow = Duration;

pub struct Host {
    pub lease: Terms,
    pub flows: BTreeSet<Flow>,
    pub last_stray_packet: Duration,
    pub process: Option<Process>,
    /// `floating.members` in its config.
    pub members: Vec<IpAddr>,
    /// How far its wall clock is ahead.
    pub skew: Duration,
    /// When a process is started, if there is none.
    pub starts_at: Duration,
    /// How long it stays away once its drain has ended. `None` unless it drains.
    pub drain: Option<Duration>,
    pub cordoned_until: Duration,
    /// The process stands still. The kernel goes on, and keeps what arrives for it.
    pub paused_until: Duration,
    /// The network does not reach it. A frozen machine is both paused and cut off.
    pub cut_off_until: Duration,
    /// It knows that one of its links is down.
    pub unfit_until: Duration,
}

pub struct Process {
    pub election: Election,
    pub facts: Facts,
    pub inbox: Inbox,
    /// Something has changed, which calls for a poll ahead of time.
    pub has_news: bool,
    pub next_poll: Duration,
    /// The epoch that it is announcing, or has announced.
    pub announcing: Option<u64>,
}

impl Host {
    pub fn new(members: usize, skew: Duration) -> Self {
        Self {
            lease: Terms::default(),
            flows: BTreeSet::new(),
            last_stray_packet: Duration::ZERO,
            process: None,
            members: (0..members).map(address).collect(),
            skew,
            starts_at: Duration::ZERO,
            drain: None,
            cordoned_until: Duration::ZERO,
            paused_until: Duration::ZERO,
            cut_off_until: Duration::ZERO,
            unfit_until: Duration::ZERO,
        }
    }

    pub fn start(&mut self, me: usize, now: Duration) {
        let left = Terms {
            took_over_at: None,
            ..self.lease
        };
        self.process = Some(Process {
            election: Election::new(address(me), &self.members, INTERVAL, left, now),
            facts: Facts::default(),
            inbox: Inbox::new(now),
            has_news: true,
            next_poll: now,
            announcing: None,
        });
    }

    pub fn priority(&self, now: Duration) -> Priority {
        match () {
            () if now < self.unfit_until => Priority::Unfit,
            () if self.drain.is_some() => Priority::Leaving,
            () if now < self.cordoned_until => Priority::Reluctant,
            () => Priority::Willing,
        }
    }

    /// Does as the driver's step does, and gives the advert to send.
    pub fn poll(&mut self, now: Duration, priority: Priority) -> Option<Advert> {
        let process = self.process.as_mut()?;
        let (election, facts) = (&mut process.election, &mut process.facts);
        if !process.has_news && now < process.next_poll && priority == facts.priority {
            return None;
        }
        (facts.priority, facts.last_stray_packet) = (priority, self.last_stray_packet);
        facts.least_epoch = (now + self.skew).as_millis() as u64;
        election.configure(&self.members, INTERVAL);
        let advert = election.poll(now, facts);
        (process.next_poll, process.has_news) = (election.next_poll(), false);
        self.lease = election.duties().lease;
        if let Some(audit) = election.duties().audit {
            facts.audited = audit.since;
        }
        advert
    }

    pub fn runs(&self, now: Duration) -> bool {
        self.process.is_some() && now >= self.paused_until
    }

    pub fn election(&self) -> Option<&Election> {
        self.process.as_ref().map(|process| &process.election)
    }

    pub fn is_owner(&self) -> bool {
        (self.election()).is_some_and(|election| election.advert().state == State::Owner)
    }

    pub fn opens_flows(&self, now: Duration) -> bool {
        self.lease.forwards && self.lease_lasts(now, Duration::ZERO)
    }

    pub fn forwards_known_flows(&self, now: Duration) -> bool {
        self.lease.forwards && self.lease_lasts(now, ms(1000))
    }

    pub fn answers(&self, now: Duration) -> bool {
        self.lease.answers && self.lease_lasts(now, Duration::ZERO)
    }

    fn lease_lasts(&self, now: Duration, extra: Duration) -> bool {
        self.lease.is_permanent || now <= self.lease.until + extra
    }
}
