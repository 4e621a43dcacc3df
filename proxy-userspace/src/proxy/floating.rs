//! Joins the floating addresses to the rest of the proxy: its health gives the election a priority,
//! and its exit waits for a move.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::sleep;
use tracing::{info, warn};

use super::state::Gateway;
use crate::{drain::Signals, floating::Priority, health::Startup, model::floating::Departure};

const PAUSE: Duration = Duration::from_millis(50);

/// Keeps the priority current. It returns only if a thread of the member has failed.
pub async fn follow(gateway: Arc<Gateway>) {
    while !gateway.floating.has_failed() {
        let cluster = gateway.cluster.facts();
        let (is_starting, has_floating) = {
            let state = gateway.state();
            (
                state.startup != Startup::default(),
                state.config.floating.is_some(),
            )
        };
        gateway.floating.set_priority(if gateway.is_draining() {
            Priority::Leaving
        } else if is_starting || cluster.node_cordoned || cluster.node_leaving {
            Priority::Reluctant
        } else {
            Priority::Willing
        });
        sleep(if has_floating { PAUSE } else { 10 * PAUSE }).await;
    }
}

/// For an exit with no drain. The lease lapses with the process, so the addresses move first.
pub async fn move_first(gateway: &Gateway, signals: &mut Signals) {
    let deadline = Instant::now() + gateway.config().drain.deadline;
    let mut logged = None;
    while let Some(Departure::Moving(cause)) = gateway.floating.departure(true) {
        let end = (gateway.cluster.facts().drain_by).map_or(deadline, |end| end.min(deadline));
        if Instant::now() >= end {
            return warn!("the move has not ended by the deadline: {cause}");
        }
        if logged.as_ref() != Some(&cause) {
            info!("waiting, since {}", logged.insert(cause));
        }
        tokio::select! {
            () = sleep(PAUSE / 5) => {}
            signal = signals.next() => return warn!("got {signal}, a second signal: ending the wait"),
        }
    }
}
