//! When the owner looks after wrapped flows: it keeps the way back to their Pods open, and ends
//! those of Pods that are gone.

use std::time::{Duration, Instant};

use proxy_common::tunnel::KEEPALIVE;
use tokio::{
    task::spawn_blocking,
    time::{MissedTickBehavior, interval, sleep},
};
use tracing::{debug, warn};

use crate::datapath::Replica;

/// With a round every [`KEEPALIVE`], no peer goes without a packet for more than one and a half.
const SILENCE: Duration = KEEPALIVE.checked_div(2).unwrap();
/// Between two looks for Pods that have ended.
const PAUSE: Duration = Duration::from_millis(250);
/// After a scan for their flows, it rests this many times as long as that took.
const REST: u32 = 50;

/// Runs for as long as this member is the owner.
pub async fn look_after(replica: &Replica) {
    tokio::join!(
        keep_peers_alive(replica),
        close_flows_of_ended_pods(replica)
    );
}

/// The first round goes to every peer, since the last owner's schedule is unknown.
async fn keep_peers_alive(replica: &Replica) {
    let (mut rounds, mut silence) = (interval(KEEPALIVE), Duration::ZERO);
    rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        rounds.tick().await;
        let replica = replica.clone();
        if let Ok(Err(error)) = spawn_blocking(move || replica.keep_peers_alive(silence)).await {
            warn!("cannot send the tunnel's keepalives: {error}");
        }
        silence = SILENCE;
    }
}

async fn close_flows_of_ended_pods(replica: &Replica) {
    let mut handled = 0;
    loop {
        let (began, endings) = (Instant::now(), replica.pod_endings());
        if endings != handled {
            let replica = replica.clone();
            match spawn_blocking(move || replica.close_flows_of_ended_pods()).await {
                Ok(Ok(flows)) => {
                    debug!(flows, "ended the flows of Pods that are gone");
                    handled = endings;
                }
                Ok(Err(error)) => warn!("cannot end the flows of Pods that are gone: {error}"),
                Err(_) => {}
            }
        }
        sleep((REST * began.elapsed()).clamp(PAUSE, KEEPALIVE)).await;
    }
}
