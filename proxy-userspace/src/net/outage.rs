//! A job that is tried again and again would fill the log for as long as it fails.

use std::fmt::Display;

use tracing::{debug, info, warn};

/// Logs a lasting failure once, and then its end.
pub struct Outage {
    /// What fails, as in "watch Pod a".
    job: String,
    /// What follows from that.
    loss: &'static str,
    ongoing: bool,
}

impl Outage {
    pub fn of(job: String, loss: &'static str) -> Self {
        Self {
            job,
            loss,
            ongoing: false,
        }
    }

    pub fn failed(&mut self, cause: &impl Display) {
        if std::mem::replace(&mut self.ongoing, true) {
            debug!("still cannot {}: {cause}", self.job);
        } else {
            warn!("cannot {}, so {}: {cause}", self.job, self.loss);
        }
    }

    pub fn worked(&mut self) {
        if std::mem::take(&mut self.ongoing) {
            info!("can {} again", self.job);
        }
    }
}
