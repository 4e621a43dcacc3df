//! A member that gets no processor time sends no heartbeat, and looks dead. This counts the moves
//! that nobody asked for while busy loops, at the proxies' own priority, hold every core.

use std::{hint, thread, time::Instant};

use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::Value;

use super::{Effort, group};
use crate::floating::{Crowd, Group};

const LOOPS_FOR_A_CORE: usize = 2;
/// They give replication something to do.
const NEW_CONNECTIONS_A_SECOND: u32 = 50;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub seconds: u64,
    pub busy_loops: usize,
    pub false_moves: u64,
    pub connections: usize,
    pub lost: usize,
}

pub fn measure(effort: Effort, progress: &ProgressBar) -> Figures {
    progress.set_message(format!("busy cores for {:?}", effort.load));
    let mut group = group(2);
    group.start_all(group.config());
    let moves_before = moves(&group);
    let crowd = Crowd {
        per_second: NEW_CONNECTIONS_A_SECOND,
        ..Crowd::to(group.fronts())
    };
    let crowd = crowd.start(&group.lab.client);

    let cores = thread::available_parallelism().expect("count the cores");
    let (busy_loops, end) = (LOOPS_FOR_A_CORE * cores.get(), Instant::now() + effort.load);
    thread::scope(|scope| {
        for _ in 0..busy_loops {
            scope.spawn(|| while hint::black_box(Instant::now()) < end {});
        }
    });

    let census = crowd.stop();
    Figures {
        seconds: effort.load.as_secs(),
        busy_loops,
        false_moves: moves(&group) - moves_before,
        connections: census.0.len(),
        lost: census.lost().count(),
    }
}

/// How often any member has taken the addresses, for whatever reason.
fn moves(group: &Group) -> u64 {
    let of_member = |member| {
        let status = group.status(member);
        let by_reason = status["moves"].as_object().expect("a member's moves");
        by_reason.values().filter_map(Value::as_u64).sum::<u64>()
    };
    (0..group.members.len()).map(of_member).sum()
}
