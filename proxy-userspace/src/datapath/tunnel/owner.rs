//! What the owner of the floating addresses does for wrapped flows beside forwarding them.

use std::{collections::HashSet, thread, time::Duration};

use proxy_common::{flow::Slot, time::Span};

use crate::datapath::{Error, Replica, kernel, resets::Resets};

/// Keeps keepalives to 100,000 a second.
const SPACING: Duration = Duration::from_micros(10);

impl Replica {
    /// Sends one keepalive to each peer that has a flow which has been silent for this long.
    pub fn keep_peers_alive(&self, silence: Duration) -> Result<(), Error> {
        let (table, silence) = (&self.0.table, Span::of(silence));
        let (mut sender, mut told) = (Resets::new(table.tunnel()?), HashSet::new());
        for part in 0.. {
            let (now, mut sent) = (kernel::now(), 0);
            let is_there = table.owns_floating()?
                && table.scan_part(part, |_, slot @ Slot { flow, .. }| {
                    if flow.is_wrapped()
                        && flow.state.is_live()
                        && now.since(flow.last_seen) >= silence
                        && told.insert((flow.peer.address, flow.peer.port.get()))
                    {
                        sender.keep_alive(slot);
                        sent += 1;
                    }
                })?;
            if !is_there {
                break;
            }
            thread::sleep(SPACING * sent);
        }
        Ok(())
    }

    /// Grows whenever [`Self::close_flows_of_ended_pods`] may have more to do.
    pub fn pod_endings(&self) -> u64 {
        self.0.pods.endings()
    }

    /// Only the targets get a RST, since the client's address may be another Pod's by now.
    /// Returns how many flows it has ended.
    pub fn close_flows_of_ended_pods(&self) -> Result<usize, Error> {
        let (table, mut picked) = (&self.0.table, Vec::new());
        table.scan_own(|number, Slot { flow, .. }| {
            if flow.is_wrapped()
                && flow.state.is_live()
                && (self.0.pods).has_ended(flow.peer.pod, flow.original().source.into())
            {
                picked.push((number, flow.state.generation()));
            }
        })?;
        if picked.is_empty() {
            return Ok(0);
        }
        let directory = self.0.directory();
        let (mut resets, mut closed) = (directory.resets(), 0);
        for (number, generation) in picked {
            if let Some(slot) = table.cut(number, generation, None)? {
                resets.send_to_target(&slot, directory.backend(&slot));
                closed += 1;
            }
        }
        Ok(closed)
    }
}
