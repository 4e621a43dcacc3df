//! Two cores at once on one Service, beside one.

use std::{
    sync::{Arc, Barrier, Mutex},
    thread,
    time::Instant,
};

use nix::unistd::Pid;

use super::traffic::Traffic;
use crate::bench::{race::pin_to, workloads::Slice};

/// Each core has flows of its own, as a network card's queues have.
pub type Pair = Arc<Mutex<[Traffic; 2]>>;

/// What two cores carry, divided by what one does: of packets, and of connections.
pub fn slice(pair: Pair) -> Slice {
    Box::new(move || {
        let mut pair = pair.lock().expect("no slice has failed");
        let mut gain = |work| 2.0 * seconds(&mut pair[..1], work) / seconds(&mut pair[..], work);
        vec![gain(Traffic::packets), gain(Traffic::connections)]
    })
}

/// By the clock on the wall, from the first core's start until the last has done the work.
fn seconds(cores: &mut [Traffic], work: fn(&mut Traffic) -> f64) -> f64 {
    on_own_cores(cores, Traffic::warm_up);
    let barrier = Barrier::new(cores.len());
    let spans = on_own_cores(cores, |traffic| {
        barrier.wait();
        let start = Instant::now();
        work(traffic);
        start..Instant::now()
    });
    let start = spans.iter().map(|span| span.start).min().expect("a core");
    let end = spans.iter().map(|span| span.end).max().expect("a core");
    (end - start).as_secs_f64()
}

fn on_own_cores<T: Send>(cores: &mut [Traffic], work: impl Fn(&mut Traffic) -> T + Sync) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let threads = Vec::from_iter(cores.iter_mut().enumerate().map(|(core, traffic)| {
            scope.spawn(move || {
                pin_to(Pid::from_raw(0), core);
                work(traffic)
            })
        }));
        let ends = threads.into_iter().map(|thread| thread.join());
        ends.map(|end| end.expect("a core's traffic")).collect()
    })
}
