//! What became of a load's connections.

use std::{collections::BTreeMap, time::SystemTime};

/// Once a load has ended, each connection that was opened is either completed or lost.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Attempts, whether or not the handshake succeeded.
    pub opened: u64,
    /// Every byte came back right, and both sides closed in order.
    pub completed: u64,
    pub lost: u64,
    /// How many of the opened were long.
    pub long: u64,
    /// The lost, by cause.
    pub causes: BTreeMap<String, u64>,
    /// By the wall clock, so that it can be found in the logs.
    pub first_loss: Option<SystemTime>,
}

impl Stats {
    pub(crate) fn record(&mut self, outcome: Result<(), String>) {
        match outcome {
            Ok(()) => self.completed += 1,
            Err(cause) => {
                self.lost += 1;
                self.first_loss.get_or_insert_with(SystemTime::now);
                *self.causes.entry(cause).or_default() += 1;
            }
        }
    }
}
