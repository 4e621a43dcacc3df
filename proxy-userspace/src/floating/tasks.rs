//! The thread for the election's other duties: announcements, pings, audits, keepalives and the key file.

use std::{future::pending, io, sync::Arc, time::Duration};

use proxy_common::{
    floating::Lease,
    flow::{Direction, Flow, Phase, State},
};
use tokio::{runtime, task::spawn_blocking, time::sleep};
use tracing::{info, warn};

use super::{
    Keys, announce,
    election::Audit,
    lease::{clock, tick},
    occupancy,
    shared::{Orders, Part, Shared},
    tunnel,
};

/// The seconds before each round of probes, in which busy flows show themselves and answers come in.
/// The later rounds are for a network that has yet to follow the move.
const BEFORE_PROBES: [u64; 8] = [1, 1, 2, 2, 4, 4, 8, 8];
const KEYS_EVERY: Duration = Duration::from_secs(1);

/// Gives the thread's work.
pub fn prepare(shared: Arc<Shared>) -> io::Result<impl FnOnce() + Send> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    Ok(move || {
        runtime.block_on(run(&shared));
        runtime.shutdown_background();
    })
}

async fn run(shared: &Arc<Shared>) {
    let announced = |epoch, result: Result<(), String>| {
        shared.tell(|state| {
            if result.is_ok() {
                state.facts.announced = epoch;
            }
            state.note(Part::Announcement, result.err());
        });
    };
    let has_lease =
        || (shared.replica.lease()).is_ok_and(|lease| lease.grants(Lease::OWNS, tick(clock())));
    let ping = async |(addresses, interval)| {
        let answered = || shared.state().facts.last_pong = Some(clock());
        occupancy::watch(addresses, interval, answered).await;
    };
    let look_after = async |_| tunnel::look_after(&shared.replica).await;
    let mut orders = shared.orders.subscribe();
    tokio::select! {
        () = announce::follow(shared.announcement.subscribe(), has_lease, announced) => {}
        () = while_ordered(shared, |orders| orders.pings.clone(), ping) => {}
        () = while_ordered(shared, |orders| orders.audit, async |what| audit(shared, what).await) => {}
        () = while_ordered(shared, |orders| orders.tunnel, look_after) => {}
        () = follow_keys(shared) => {}

        _ = orders.wait_for(|orders| orders.is_over) => {}
    }
}

/// Runs `work` for each value that a part of the orders takes, for as long as it has that value.
pub async fn while_ordered<T: Clone + PartialEq>(
    shared: &Shared,
    part: impl Fn(&Orders) -> Option<T>,
    work: impl AsyncFn(T),
) {
    let mut orders = shared.orders.subscribe();
    loop {
        let current = part(&orders.borrow_and_update());
        let working = async {
            if let Some(value) = current.clone() {
                work(value).await;
            }
            pending::<()>().await;
        };
        tokio::select! {
            biased;
            _ = orders.wait_for(|orders| part(orders) != current) => {}
            () = working => {}
        }
    }
}

/// The target is asked first. A client's node may translate a Service's address, and a probe that
/// its conntrack does not know gets a RST for an answer even if the connection is alive.
async fn audit(shared: &Shared, Audit { since, is_full }: Audit) {
    let is_in_doubt = move |flow: &Flow| {
        is_full || flow.state.phase() == Phase::OPENING || flow.state.has_any(State::ANY_FIN)
    };
    let ends = [Direction::ORIGINAL, Direction::REPLY].into_iter().cycle();
    for (pause, towards) in BEFORE_PROBES.into_iter().zip(ends) {
        sleep(Duration::from_secs(pause)).await;
        let replica = shared.replica.clone();
        let is_answered =
            move |flow: &Flow| flow.state.has_any(State::ANSWERED) && is_in_doubt(flow);
        let probed = spawn_blocking(move || replica.probe(towards, tick(since), is_answered));
        match probed.await {
            Ok(Ok(0)) => break,
            Ok(Err(error)) => warn!("cannot probe the flows that may have closed: {error}"),
            _ => {}
        }
    }
    shared.tell(|state| state.facts.audited = since);
}

async fn follow_keys(shared: &Shared) {
    loop {
        sleep(KEYS_EVERY).await;
        read_keys(shared).await;
        // Each time, since an edit of the config may have crossed the last change.
        let (replica, keys) = (
            shared.replica.clone(),
            shared.state().settings.keys.tunnel_keys(),
        );
        if let Ok(Err(error)) = spawn_blocking(move || replica.set_tunnel_keys(Some(keys))).await {
            warn!("cannot give the tunnel its keys: {error}");
        }
    }
}

async fn read_keys(shared: &Shared) {
    let path = shared.state().settings.key_path.clone();
    let Ok((loaded, path)) = spawn_blocking(move || (Keys::load(&path), path)).await else {
        return;
    };
    let state = &mut *shared.state();
    let problem = loaded.as_ref().err();
    state.note(
        Part::Keys,
        problem.map(|error| format!("keeping the last keys: {error}")),
    );
    if let Ok(keys) = loaded
        && keys != state.settings.keys
        && path == state.settings.key_path
    {
        info!("the key file has changed");
        state.settings.keys = keys;
    }
}
