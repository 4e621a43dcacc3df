//! Hands each change of a flow to every open stream.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet, VecDeque},
    io,
    net::IpAddr,
    os::fd::AsFd,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use proxy_common::floating::Change;
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::Notify,
    time::sleep,
};

use super::frames::Mark;
use crate::{datapath::ChangeRing, floating::shared::Shared};

/// Changes gather for this long, so that a short connection costs one record and no wake-up of its own.
const GATHERING: Duration = Duration::from_millis(4);
/// More than the ring holds.
const BATCH: usize = 1 << 14;
/// The changes that may wait for one stream. That is 10 MB.
const MAX_QUEUED: usize = 1 << 16;

pub struct Hub {
    pub shared: Arc<Shared>,
    ring: RefCell<ChangeRing>,
    /// The programs' count of changes that found the ring full, as last read.
    lost: Cell<u64>,
    outboxes: RefCell<BTreeMap<IpAddr, Rc<Outbox>>>,
}

/// What waits to be sent on one stream.
#[derive(Default)]
pub struct Outbox {
    pub changes: RefCell<VecDeque<Change>>,
    pub pong: Cell<Option<Mark>>,
    pub filled: Notify,
    /// Why the stream must end, and the wake-up for that.
    end: (Cell<&'static str>, Notify),
}

impl Outbox {
    fn end(&self, cause: &'static str) {
        self.end.0.set(cause);
        self.end.1.notify_one();
    }

    pub async fn ended(&self) -> io::Error {
        self.end.1.notified().await;
        io::Error::other(self.end.0.get())
    }
}

impl Hub {
    pub fn new(shared: Arc<Shared>, ring: ChangeRing) -> Self {
        Self {
            shared,
            ring: RefCell::new(ring),
            lost: Cell::default(),
            outboxes: RefCell::default(),
        }
    }

    /// Reads the ring for as long as it is polled.
    pub async fn follow_ring(&self) -> io::Result<()> {
        let descriptor = self.ring.borrow().as_fd().try_clone_to_owned()?;
        // SAFETY: the `AsyncFd` owns the descriptor, which thus stays open and the same.
        let readable = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
        loop {
            let mut ready = readable.readable().await?;
            sleep(GATHERING).await;
            ready.clear_ready();
            while self.read_ring()? != 0 {
                sleep(GATHERING).await;
            }
        }
    }

    /// Queues all the changes so far, and returns their number.
    pub fn read_ring(&self) -> io::Result<usize> {
        let changes = self.ring.borrow_mut().take(BATCH);
        let lost = self
            .shared
            .replica
            .globals()
            .map_err(io::Error::other)?
            .lost_changes;
        if self.lost.replace(lost) != lost {
            self.end_all("changes came faster than they were read");
        }
        let count = changes.len();
        if !self.outboxes.borrow().is_empty() {
            self.queue(&latest(changes), None);
        }
        Ok(count)
    }

    /// For every stream but the one that the changes came by.
    pub fn queue(&self, changes: &[Change], origin: Option<IpAddr>) {
        for (peer, outbox) in self.outboxes.borrow().iter() {
            let mut queued = outbox.changes.borrow_mut();
            if Some(*peer) == origin || changes.is_empty() {
                continue;
            } else if queued.len() + changes.len() > MAX_QUEUED {
                outbox.end("the other member takes changes too slowly");
            } else {
                queued.extend(changes);
                outbox.filled.notify_one();
            }
        }
    }

    pub fn end_all(&self, cause: &'static str) {
        for outbox in self.outboxes.borrow().values() {
            outbox.end(cause);
        }
    }

    /// Ends any other stream to that member. The outbox gets every change from now on.
    pub fn open(&self, peer: IpAddr) -> io::Result<Rc<Outbox>> {
        self.read_ring()?;
        let outbox = Rc::<Outbox>::default();
        if let Some(former) = self.outboxes.borrow_mut().insert(peer, outbox.clone()) {
            former.end("it has opened another");
        }
        self.forget_progress(peer);
        Ok(outbox)
    }

    pub fn close(&self, peer: IpAddr, outbox: &Rc<Outbox>) {
        if self.is_current(peer, outbox) {
            self.outboxes.borrow_mut().remove(&peer);
            self.forget_progress(peer);
        }
    }

    pub fn is_current(&self, peer: IpAddr, outbox: &Rc<Outbox>) -> bool {
        (self.outboxes.borrow().get(&peer)).is_some_and(|current| Rc::ptr_eq(current, outbox))
    }

    pub fn has_stream_to(&self, peer: IpAddr) -> bool {
        self.outboxes.borrow().contains_key(&peer)
    }

    fn forget_progress(&self, peer: IpAddr) {
        self.shared.tell(|state| {
            state.facts.streams.remove(&peer);
            state.lags.remove(&peer);
        });
    }
}

/// Each flow's last change. Two CPUs may write theirs out of order, so a close is always kept.
fn latest(mut changes: Vec<Change>) -> Vec<Change> {
    let mut seen = BTreeSet::new();
    changes.reverse();
    changes.retain(|Change { flow, slot, .. }| {
        seen.insert(u64::from(*slot) << 16 | u64::from(flow.state.generation()))
            || !flow.state.is_live()
    });
    changes.reverse();
    changes
}
