//! How long a new standby takes to get a large table from the owner.

use std::time::Instant;

use indicatif::ProgressBar;
use serde::Serialize;

use super::{Effort, config, fill, group};
use crate::{bench::Spread, eventually};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub flows: u32,
    pub rounds: usize,
    /// From the start of the standby's process until it has them all and is in sync.
    pub seconds: Spread,
    /// The part of that until it is ready, in which it makes its table and loads its programs.
    pub start_seconds: Spread,
}

pub fn measure(effort: Effort, progress: &ProgressBar) -> Figures {
    let flows = effort.flows_to_copy;
    progress.set_message(format!("a copy of {flows} flows"));
    // A table outlives its process, so each round takes a new host.
    let mut group = group(1 + effort.copies);
    let config = config(&group, flows);
    group.members[0].start(&config);
    group.owner();
    fill(&group, flows);

    let (mut seconds, mut start_seconds) = (Vec::new(), Vec::new());
    for standby in 1..=effort.copies {
        let start = Instant::now();
        group.members[standby].start(&config);
        start_seconds.push(start.elapsed().as_secs_f64());
        eventually("the standby has every flow", || {
            let status = group.status(standby);
            status["inSync"] == true && status["flows"] == flows
        });
        seconds.push(start.elapsed().as_secs_f64());
        group.members[standby].kill();
        group.await_status(0, "standby", ());
        progress.tick();
    }
    Figures {
        flows,
        rounds: effort.copies,
        seconds: Spread::of(seconds),
        start_seconds: Spread::of(start_seconds),
    }
}
