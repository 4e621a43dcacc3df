//! The flow log: from the programs' ring buffer to JSON lines.
//!
//! ```text
//! programs ─ ring ─> reader ─ queue ─> writer ─> output
//! ```
//!
//! Only the writer ever waits for the output. A full ring or queue loses the newest event, and
//! counts it. The reader names an event's Service at once, before its id is reused.

mod line;
mod output;

use std::{
    iter,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender},
    },
    thread,
    time::{Duration, SystemTime},
};

use aya::maps::{MapData, RingBuf};
use line::Line;
use nix::time::ClockId;
pub use output::FlowLogOutput;
use proxy_common::flow::Event;

use super::{
    Shared,
    error::{Doing, Error},
    lock,
};

/// The programs wake nobody, which would cost forwarding time. The ring holds 6,000 events.
const POLL: Duration = Duration::from_millis(20);
/// Events that are named by one copy of the directory.
const BATCH: usize = 4096;
/// Lines that may wait for the output.
const QUEUE: usize = 16_384;
/// How long the exit waits for the output to take the last lines.
const LAST_CALL: Duration = Duration::from_secs(2);

type Ring = RingBuf<MapData>;

/// Dropping it ends its threads.
pub struct FlowLog {
    counts: Arc<Counts>,
    /// The reader ends when the sender goes, and the receiver hangs up when the writer has ended.
    running: Mutex<Option<(Sender<()>, Receiver<()>)>>,
}

/// Events by what has become of them.
#[derive(Default)]
struct Counts {
    taken: AtomicU64,
    written: AtomicU64,
    lost: AtomicU64,
}

impl FlowLog {
    pub(super) fn start(shared: Arc<Shared>, output: FlowLogOutput) -> Result<Self, Error> {
        let action = "start the flow log";
        let ring = shared.table.ring("EVENTS")?;
        let counts = Arc::new(Counts::default());
        let (lines, queue) = mpsc::sync_channel(QUEUE);
        let ((stop, stopped), (alive, ended)) = (mpsc::channel(), mpsc::channel());
        let [readers, writers] = [(); 2].map(|()| Arc::clone(&counts));
        thread::Builder::new()
            .name("flow-log-read".into())
            .spawn(move || read(&shared, ring, &lines, &readers, &stopped))
            .doing(action)?;
        thread::Builder::new()
            .name("flow-log-write".into())
            .spawn(move || {
                output.write_all(&queue, &writers);
                drop(alive);
            })
            .doing(action)?;
        Ok(Self {
            counts,
            running: Mutex::new(Some((stop, ended))),
        })
    }

    /// The events that left the ring and will never be written.
    pub(super) fn lost(&self) -> u64 {
        self.counts.lost.load(Relaxed)
    }

    /// Writes what is left. Returns how many lines the output did not take in time.
    pub(super) fn finish(&self) -> u64 {
        if let Some((stop, ended)) = lock(&self.running).take() {
            drop(stop);
            let _ = ended.recv_timeout(LAST_CALL);
        }
        let settled = self.counts.written.load(Relaxed) + self.lost();
        self.counts.taken.load(Relaxed).saturating_sub(settled)
    }
}

/// Empties the ring of the previous process's events. A later log would name them by ids long reused.
pub(super) fn discard(shared: &Shared) -> Result<(), Error> {
    let mut ring = shared.table.ring("EVENTS")?;
    while ring.next().is_some() {}
    Ok(())
}

fn read(
    shared: &Shared,
    mut ring: Ring,
    lines: &SyncSender<Line>,
    counts: &Counts,
    stopped: &Receiver<()>,
) {
    loop {
        let is_last = stopped.recv_timeout(POLL) != Err(RecvTimeoutError::Timeout);
        while pass_on(shared, &mut ring, lines, counts) == BATCH {}
        if is_last {
            return;
        }
    }
}

/// Moves one batch from the ring to the queue, and returns its size.
fn pass_on(shared: &Shared, ring: &mut Ring, lines: &SyncSender<Line>, counts: &Counts) -> usize {
    let next = || Some(bytemuck::try_pod_read_unaligned::<Event>(&ring.next()?).ok());
    let events: Vec<_> = iter::from_fn(next).take(BATCH).collect();
    if events.is_empty() {
        return 0;
    }
    counts.taken.fetch_add(events.len() as u64, Relaxed);
    let (directory, boot) = (shared.directory(), boot());
    for event in &events {
        let line = event
            .as_ref()
            .and_then(|event| Line::of(event, &directory, boot));
        if line.is_none_or(|line| lines.try_send(line).is_err()) {
            counts.lost.fetch_add(1, Relaxed);
        }
    }
    events.len()
}

/// When the programs' clock stood at zero, by the wall clock as it is set now.
fn boot() -> SystemTime {
    let uptime = ClockId::CLOCK_MONOTONIC.now();
    SystemTime::now() - uptime.map_or(Duration::ZERO, Duration::from)
}
