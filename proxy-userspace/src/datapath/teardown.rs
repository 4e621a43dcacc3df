//! Resets every connection of a data plane that is about to go.
//!
//! SIGKILL may come before the end, so the longest silent go first. A peer that sends soon learns
//! from the answer to its own packet, while one that only waits has no other way to find out.

use std::{
    cmp::Reverse,
    num::NonZero,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

use proxy_common::{address::Protocol, flow::Slot, time::Span};

use super::{
    error::Error,
    kernel::{self, FlowTable},
    scan::Directory,
};

/// One thread ends flows while another sends. More would only wait for their turn to send.
const MAX_THREADS: usize = 2;
/// The flows that a thread takes at a time.
const BATCH: usize = 256;

/// Small, since there may be one for each slot of the table.
struct Connection {
    silent: Span,
    slot: u32,
    generation: u16,
}

/// Ends every live TCP flow with a RST to both ends, and returns their number. A flow that cannot
/// be ended does not keep the others from it.
pub fn reset_all(table: &FlowTable, directory: &Directory) -> Result<usize, Error> {
    let connections = longest_silent_first(table)?;
    let (next, ended) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let work = || {
        let (mut resets, mut result) = (directory.resets(), Ok(()));
        while let Some(batch) = connections.chunks(BATCH).nth(next.fetch_add(1, Relaxed)) {
            for connection in batch {
                match table.cut(connection.slot, connection.generation, None) {
                    Ok(Some(slot)) => {
                        resets.send(&slot, directory.backend(&slot));
                        ended.fetch_add(1, Relaxed);
                    }
                    Ok(None) => {}
                    Err(error) => result = Err(error),
                }
            }
        }
        result
    };
    let cpus = thread::available_parallelism().map_or(1, NonZero::get);
    let threads = cpus.min(MAX_THREADS).min(connections.len() / BATCH);
    thread::scope(|scope| {
        // A node that is short of memory or PIDs may refuse a thread, and the others do its share.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let others: Vec<_> = (1..threads).filter_map(spawn).collect();
        let own = work();
        let mut results = others.into_iter().filter_map(|other| other.join().ok());
        own.and(results.try_for_each(|result| result))
    })?;
    Ok(ended.into_inner())
}

fn longest_silent_first(table: &FlowTable) -> Result<Vec<Connection>, Error> {
    let (mut connections, now) = (Vec::new(), kernel::now());
    table.scan_own(|slot, Slot { flow, .. }| {
        if flow.state.is_live() && flow.protocol() == Protocol::TCP {
            connections.push(Connection {
                silent: now.since(flow.last_seen),
                slot,
                generation: flow.state.generation(),
            });
        }
    })?;
    connections.sort_unstable_by_key(|connection| Reverse(connection.silent));
    Ok(connections)
}
