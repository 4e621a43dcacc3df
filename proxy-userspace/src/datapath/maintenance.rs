//! The maintenance loop: a thread that follows the network, and expires and collects what is unused.

use std::{
    io::{self, PipeReader, PipeWriter},
    os::fd::AsFd,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{
    Shared,
    error::{Doing, Error},
    host_ports::HostTable,
    kernel::Log,
    network::{Change, Changes},
    reconcile::Reconciler,
    routing::Misses,
};

const TICK: Duration = Duration::from_millis(500);
/// Lets a burst of changes end, and bounds the work that a flapping link can cause.
const SETTLE: Duration = Duration::from_millis(20);

/// Dropping it ends the thread.
pub struct Maintenance {
    _alive: PipeWriter,
}

impl Maintenance {
    pub fn spawn(
        shared: Arc<Shared>,
        changes: Changes,
        misses: Misses,
        log: Log,
    ) -> Result<Self, Error> {
        let action = "start the data plane's thread";
        let (ended, alive) = io::pipe().doing(action)?;
        let thread = thread::Builder::new().name("datapath".into());
        thread
            .spawn(move || run(&shared, &changes, misses, log, &ended))
            .doing(action)?;
        Ok(Self { _alive: alive })
    }
}

fn run(shared: &Shared, changes: &Changes, mut misses: Misses, mut log: Log, ended: &PipeReader) {
    let [
        mut lease,
        mut targets,
        mut hooks,
        mut host,
        mut expiry,
        mut host_expiry,
        mut gc,
    ] = std::array::from_fn(|_| Task::default());
    let host_table = super::lock(&shared.reconciler).host_table();
    let mut pending = Change::default();
    // When the events that have come in are to be read.
    let mut settled: Option<Instant> = None;
    loop {
        let events = changes.descriptors().filter(|_| settled.is_none());
        let descriptors = [ended.as_fd(), misses.as_fd()].into_iter().chain(events);
        let mut waits = Vec::from_iter(descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let wait = settled.map_or(TICK, |at| at.saturating_duration_since(Instant::now()));
        let timeout = PollTimeout::try_from(wait + Duration::from_millis(1));
        let _ = poll(&mut waits, timeout.unwrap_or(PollTimeout::MAX));
        if waits[0].any() == Some(true) {
            return;
        }
        if waits[2..].iter().any(|wait| wait.any() == Some(true)) {
            settled = Some(Instant::now() + SETTLE);
        }
        serve_route_misses(shared, &mut misses);
        if settled.take_if(|at| *at <= Instant::now()).is_some() {
            changes.take(&mut pending);
        }
        let followed = if pending.is_empty() {
            Ok(())
        } else {
            shared.change(|reconciler| reconciler.follow(&pending))
        };
        match followed {
            Ok(()) => {
                pending = Change::default();
                lease.every(TICK, || shared.change(Reconciler::renew_lease));
            }
            Err(error) => tracing::warn!("{error}; trying again"),
        }
        targets.every(TICK / 2, || shared.change(Reconciler::follow_targets));
        // The kernel announces no change to a hook.
        hooks.adaptive(|| {
            shared.change(Reconciler::attach);
            Ok(())
        });
        host.adaptive(|| shared.change(Reconciler::follow_host));
        expiry.adaptive(|| shared.table.expire());
        host_expiry.adaptive(|| host_table.iter().try_for_each(HostTable::expire));
        gc.adaptive(|| shared.collect_garbage());
        log.flush();
    }
}

/// Looks up the routes that the programs have missed. A flood from made-up addresses asks for one
/// with each packet, so a rest follows that keeps this to a fifth of a core.
fn serve_route_misses(shared: &Shared, misses: &mut Misses) {
    let before = cpu_time();
    let keys = misses.take();
    if keys.is_empty() {
        return;
    }
    if let Err(error) = shared.change(|reconciler| reconciler.add_client_routes(&keys)) {
        tracing::warn!("{error}");
    }
    thread::sleep(4 * cpu_time().saturating_sub(before));
}

/// Work that comes round again.
#[derive(Default)]
struct Task {
    due: Option<Instant>,
}

impl Task {
    const SOONEST: Duration = Duration::from_millis(900);
    const LATEST: Duration = Duration::from_secs(15);
    /// A task rests this many times as long as it worked.
    const REST: u32 = 1000;

    fn every(&mut self, period: Duration, work: impl FnOnce() -> Result<(), Error>) {
        self.run(|_| period, work);
    }

    /// About once a second, and less often as the work grows.
    fn adaptive(&mut self, work: impl FnOnce() -> Result<(), Error>) {
        self.run(
            |cost| (cost * Self::REST).clamp(Self::SOONEST, Self::LATEST),
            work,
        );
    }

    fn run(
        &mut self,
        rest: impl FnOnce(Duration) -> Duration,
        work: impl FnOnce() -> Result<(), Error>,
    ) {
        if self.due.is_some_and(|due| Instant::now() < due) {
            return;
        }
        let before = cpu_time();
        if let Err(error) = work() {
            tracing::warn!("{error}");
        }
        self.due = Some(Instant::now() + rest(cpu_time().saturating_sub(before)));
    }
}

fn cpu_time() -> Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID
        .now()
        .map_or(Duration::ZERO, Duration::from)
}
