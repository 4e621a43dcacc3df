//! Has the node merge the segments of the Pods' downloads (GRO), which it then forwards at a
//! fraction of the cost.
//!
//! The kernel does that only at the port of a tunnel's socket, and replies come to whichever port
//! the node's masquerade has chosen. So the programs name the ports that downloads come to, and
//! each has a [`GroSocket`] while it is busy. Without one a download is only slower.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use proxy_common::capture::MAX_DOWNLOAD_MARKS;

use crate::datapath::{
    Error,
    kernel::{Object, RawMap},
    network::GroSocket,
    source_ports::{TUNNEL_PORTS, UNPRIVILEGED},
};

const MAP: &str = "DOWNLOADS";
/// So many marks between two looks make a port busy.
const BUSY: usize = 4;
const LINGER: Duration = Duration::from_secs(30);
const MAX_SOCKETS: usize = 32;
/// Each takes some milliseconds, for which a Pod's start may wait.
const OPENED_AT_ONCE: usize = 4;

pub struct Downloads {
    marks: RawMap,
    /// `None` for a port that could not be had. It is not tried again while it is busy, so a
    /// server that restarts gets its port back.
    ports: BusyPorts<Option<GroSocket>>,
}

impl Downloads {
    pub fn open(object: &mut Object) -> Result<Self, Error> {
        Ok(Self {
            marks: RawMap::open(&object.own_map(MAP)?, MAP)?,
            ports: BusyPorts(BTreeMap::new()),
        })
    }

    /// Call about once a second.
    pub fn follow(&mut self, now: Instant) -> Result<(), Error> {
        let mut marks: Vec<u16> = Vec::new();
        while marks.len() < MAX_DOWNLOAD_MARKS as usize
            && let Some(port) = self.marks.pop()?
        {
            marks.push(bytemuck::pod_read_unaligned(&port));
        }
        self.ports.follow(marks, now, |port| {
            let tell = |error: &Error| tracing::info!("a download goes without GRO: {error}");
            GroSocket::open(port).inspect_err(tell).ok()
        });
        Ok(())
    }
}

/// By port, its socket and when it was last busy.
struct BusyPorts<S>(BTreeMap<u16, (S, Instant)>);

impl<S> BusyPorts<S> {
    fn follow(&mut self, mut marks: Vec<u16>, now: Instant, mut open: impl FnMut(u16) -> S) {
        marks.retain(|port| UNPRIVILEGED.contains(port) && !TUNNEL_PORTS.contains(port));
        marks.sort_unstable();
        let most = MAX_SOCKETS.min(self.0.len() + OPENED_AT_ONCE);
        for run in marks.chunk_by(u16::eq).filter(|run| run.len() >= BUSY) {
            if let Some((_, last_busy)) = self.0.get_mut(&run[0]) {
                *last_busy = now;
            } else if self.0.len() < most {
                self.0.insert(run[0], (open(run[0]), now));
            }
        }
        self.0.retain(|_, (_, last_busy)| now < *last_busy + LINGER);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_opened_once_and_held_until_it_has_been_quiet_for_a_while() {
        let (mut ports, start, mut opened) = (BusyPorts(BTreeMap::new()), Instant::now(), vec![]);
        let mut held_after = |seconds, marks: &[u16]| {
            let now = start + Duration::from_secs(seconds);
            ports.follow(marks.to_vec(), now, |port| opened.push(port));
            Vec::from_iter(ports.0.keys().copied())
        };
        let slow_and_fast = [[40_001, 40_000].repeat(3), vec![40_000]].concat();

        assert_eq!(held_after(0, &slow_and_fast), [40_000]);
        assert_eq!(held_after(20, &[40_000; 4]), [40_000]);
        assert_eq!(held_after(49, &[40_000; 3]), [40_000]);
        assert!(held_after(50, &[]).is_empty());
        assert_eq!(opened, [40_000]);
    }

    #[test]
    fn few_ports_are_held_and_never_an_overlays_or_a_privileged_one() {
        let (mut ports, now) = (BusyPorts(BTreeMap::new()), Instant::now());
        let marks = Vec::from_iter((51_800..51_900).chain([0, 53])).repeat(BUSY);
        for look in 1..20 {
            ports.follow(marks.clone(), now, drop);
            assert_eq!(ports.0.len(), MAX_SOCKETS.min(look * OPENED_AT_ONCE));
        }
        let held = [0, 53, 51_819, 51_820].map(|port| ports.0.contains_key(&port));
        assert_eq!(held, [false, false, true, false]);
    }
}
