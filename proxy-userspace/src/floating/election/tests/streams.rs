//! A model of `replication/`: who dials whom, what is copied, and what each end is told.

use std::{collections::BTreeSet, mem, time::Duration};

use super::{TICK, address, host::Flow, index, ms, world::World};
use crate::floating::election::{Replication, Stream};

const SILENCE: Duration = ms(5000);
const AGES_EVERY: Duration = ms(10_000);

pub struct Link {
    /// The host that has dialled, and the one that has accepted.
    ends: [End; 2],
    /// What is left of the time that the tables take. `None` once they have been copied.
    copying: Option<Duration>,
    /// The flows that the dialler had when it dialled.
    doubted: BTreeSet<Flow>,
    moved_at: Duration,
}

struct End {
    host: usize,
    is_open: bool,
    outbox: Vec<Flow>,
}

impl World {
    /// A flow has opened at `host`, or has come to it from `origin`.
    pub fn add_flow(&mut self, host: usize, flow: Flow, origin: Option<usize>) {
        self.hosts[host].flows.insert(flow);
        if origin.is_some() && !self.orders(host).serves {
            return;
        }
        for link in &mut self.links {
            for side in 0..2 {
                if link.ends[side].host == host && Some(link.ends[1 - side].host) != origin {
                    link.ends[side].outbox.push(flow);
                }
            }
        }
    }

    pub fn close_streams(&mut self, host: usize) {
        for link in &mut self.links {
            (link.ends.iter_mut()).for_each(|end| end.is_open &= end.host != host);
        }
        let process = self.process(host);
        process.facts.streams.clear();
        process.has_news = true;
    }

    /// Carries out a host's orders to forget and to dial.
    pub fn obey_replication(&mut self, me: usize) {
        let orders = self.orders(me);
        if mem::replace(&mut self.process(me).facts.forgotten, orders.forget) != orders.forget {
            self.hosts[me].flows.clear();
            self.close_streams(me);
        }
        let Some(owner) = orders.follows.map(index) else {
            return;
        };
        if self.process(me).facts.streams.contains_key(&address(owner))
            || !self.can_talk(me, owner)
            || !self.election(owner).peers().contains(&address(me))
        {
            return;
        }
        let joins = |link: &Link| (link.ends.iter()).all(|end| [me, owner].contains(&end.host));
        self.links.retain(|link| !joins(link));
        let ends = [(me, owner), (owner, me)].map(|(host, peer)| {
            self.tell(host, peer, Some(Stream::default()));
            End {
                host,
                is_open: true,
                outbox: Vec::new(),
            }
        });
        self.links.push(Link {
            ends,
            copying: Some(self.copy_time),
            doubted: self.hosts[me].flows.clone(),
            moved_at: self.now,
        });
    }

    pub fn run_streams(&mut self) {
        for link in 0..self.links.len() {
            let [dialler, server] = self.links[link].ends.each_ref().map(|end| end.host);
            self.close_if_due(link, 0, dialler, server);
            self.close_if_due(link, 1, server, dialler);
            if self.links[link].ends.iter().all(|end| end.is_open) && self.can_talk(dialler, server)
            {
                self.links[link].moved_at = self.now;
                self.copy(link, dialler, server);
                self.deliver(link, 0, dialler, server);
                self.deliver(link, 1, server, dialler);
            }
        }
        (self.links).retain(|link| link.ends.iter().any(|end| end.is_open));
    }

    fn close_if_due(&mut self, link: usize, side: usize, me: usize, peer: usize) {
        let Link { ends, moved_at, .. } = &self.links[link];
        if !ends[side].is_open || !self.hosts[me].runs(self.now) {
            return;
        }
        let orders = self.orders(me);
        if !(orders.serves || orders.follows == Some(address(peer)))
            || (!ends[1 - side].is_open && self.reaches(peer, me))
            || self.now > *moved_at + SILENCE
        {
            self.links[link].ends[side].is_open = false;
            self.tell(me, peer, None);
        }
    }

    fn copy(&mut self, link: usize, dialler: usize, server: usize) {
        let Some(left) = self.links[link].copying else {
            return;
        };
        self.links[link].copying = left.checked_sub(TICK);
        if left >= TICK {
            return;
        }
        for flow in &self.table_to_send(dialler) - &self.hosts[server].flows {
            self.add_flow(server, flow, Some(dialler));
        }
        let table = self.table_to_send(server);
        let gone = &self.links[link].doubted - &table;
        self.hosts[dialler]
            .flows
            .retain(|flow| !gone.contains(flow));
        for flow in &table - &self.hosts[dialler].flows {
            self.add_flow(dialler, flow, Some(server));
        }
    }

    fn table_to_send(&self, host: usize) -> BTreeSet<Flow> {
        match self.orders(host) {
            orders if orders.serves || orders.contributes => self.hosts[host].flows.clone(),
            _ => BTreeSet::new(),
        }
    }

    /// Each direction stalls now and then, so the two ends learn of progress at different times.
    fn deliver(&mut self, link: usize, side: usize, me: usize, peer: usize) {
        if self.rng.bool() && !self.now.as_millis().is_multiple_of(3 * TICK.as_millis()) {
            return;
        }
        self.send_changes(link, side, me, peer);
        let (now, flush) = (self.now, self.orders(me).flush);
        let confirmed = self.process(me).facts.streams[&address(peer)].confirmed;
        if self.links[link].copying.is_none() && (confirmed < flush || now > confirmed + AGES_EVERY)
        {
            // The confirmation comes behind the other end's own changes.
            self.send_changes(link, 1 - side, peer, me);
            let stream = Stream {
                is_synced: true,
                // The packets of this step are yet to come.
                confirmed: now - ms(1),
            };
            self.tell(me, peer, Some(stream));
        }
    }

    fn send_changes(&mut self, link: usize, side: usize, me: usize, peer: usize) {
        for flow in mem::take(&mut self.links[link].ends[side].outbox) {
            self.add_flow(peer, flow, Some(me));
        }
    }

    fn tell(&mut self, me: usize, peer: usize, stream: Option<Stream>) {
        let process = self.process(me);
        match stream {
            Some(stream) => process.facts.streams.insert(address(peer), stream),
            None => process.facts.streams.remove(&address(peer)),
        };
        process.has_news = true;
    }

    fn can_talk(&self, one: usize, other: usize) -> bool {
        (self.hosts[one].runs(self.now) && self.reaches(one, other))
            && (self.hosts[other].runs(self.now) && self.reaches(other, one))
    }

    fn orders(&self, host: usize) -> Replication {
        self.election(host).duties().replication
    }
}
