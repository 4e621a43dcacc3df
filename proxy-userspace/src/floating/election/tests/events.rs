//! What people and faults do to a world. Each event names a host, and how long it lasts.

use std::time::Duration;

use super::{address, ms, world::World};

#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// It exits once it is free, and a new process starts so much later.
    Drain(usize, Duration),
    Cordon(usize, Duration),
    /// `outfall move` on a host, perhaps with `--to`.
    Request(usize, Option<usize>),
    /// It is taken off every host's list of members, and later put back.
    Unlist(usize, Duration),
    /// One host's config now lists the other, or does not.
    Configure(usize, usize, bool),
    /// The process is killed, and the kernel keeps its lease.
    Kill(usize, Duration),
    /// The process exits without waiting for a move.
    Stop(usize, Duration),
    /// The machine dies, and comes back with an empty kernel.
    Reboot(usize, Duration),
    /// A router's cache entry for the host expires, and it asks who has the addresses.
    Expire(usize),
    Pause(usize, Duration),
    /// The whole machine stands still, and what is sent to it is lost.
    Freeze(usize, Duration),
    /// Its cable is pulled, and it knows.
    LinkDown(usize, Duration),
    /// The hosts in this bit mask and the rest cannot reach each other.
    Partition(u8, Duration),
    /// Nothing passes from the first host to the second.
    Block(usize, usize, Duration),
    /// This share of the heartbeats is lost, and others are up to a second late.
    Storm(f64, Duration),
}

impl World {
    pub fn apply(&mut self, event: Event) {
        let (now, hosts) = (self.now, self.hosts.len());
        self.judge.note(now, format!("{event:?}"));
        match event {
            Event::Drain(host, _)
            | Event::Request(host, _)
            | Event::Kill(host, _)
            | Event::Stop(host, _)
            | Event::Reboot(host, _)
                if !self.hosts[host].runs(now) => {}
            Event::Drain(host, away) => self.hosts[host].drain = Some(away),
            Event::Cordon(host, time) => self.hosts[host].cordoned_until = now + time,
            Event::Request(host, to) => {
                let process = self.process(host);
                process.has_news = true;
                if process.election.request_move(to.map(address)).is_ok() {
                    self.judge.requests += 1;
                }
            }
            Event::Unlist(member, time) => {
                // Each host reads its file at a time of its own.
                for host in 0..hosts {
                    let at = now + ms(self.rng.u64(..500));
                    let change = |is_listed| Event::Configure(host, member, is_listed);
                    (self.agenda).extend([(at, change(false)), (at + time, change(true))]);
                }
            }
            Event::Configure(host, member, is_listed) => {
                let members = &mut self.hosts[host].members;
                members.retain(|other| *other != address(member));
                members.extend(is_listed.then_some(address(member)));
            }
            Event::Kill(host, time) => self.kill(host, time),
            Event::Stop(host, time) => self.stop(host, time),
            Event::Reboot(host, time) => {
                self.kill(host, time);
                let host = &mut self.hosts[host];
                (host.lease, host.flows) = Default::default();
                host.cut_off_until = now + time;
            }
            Event::Expire(host) => {
                let answers = self.hosts.iter().position(|host| host.answers(now));
                if self.destination == Some(host) && !self.hosts[host].is_owner() {
                    self.destination = answers.or(self.destination);
                }
            }
            Event::Pause(host, time) => self.hosts[host].paused_until = now + time,
            Event::Freeze(host, time) => {
                let host = &mut self.hosts[host];
                (host.paused_until, host.cut_off_until) = (now + time, now + time);
            }
            Event::LinkDown(host, time) => {
                let host = &mut self.hosts[host];
                (host.unfit_until, host.cut_off_until) = (now + time, now + time);
            }
            Event::Partition(mask, time) => {
                let pairs = (0..hosts).flat_map(|from| (0..hosts).map(move |to| (from, to)));
                for (from, to) in pairs.filter(|(from, to)| (mask >> from ^ mask >> to) & 1 != 0) {
                    self.network.blocked_until[from][to] = now + time;
                }
            }
            Event::Block(from, to, time) => self.network.blocked_until[from][to] = now + time,
            Event::Storm(loss, time) => {
                (self.network.storm, self.network.stormy_until) = ((loss, ms(1000)), now + time);
            }
        }
    }
}
