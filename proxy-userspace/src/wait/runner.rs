//! Repeats a plan's checks. It spawns no task, so to drop its future is to end every request.

use std::{cell::RefCell, time::Duration};

use futures_util::future::try_join_all;

use super::{Check, Line, Miss, Plan, State, one_line};

/// The error of a check whose first attempt has not ended.
pub(super) const UNANSWERED: &str = "no answer yet";

#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// The limit of each request.
    pub request: Duration,
    /// The pause between a check's attempts.
    pub interval: Duration,
}

/// A plan, and how far it has come.
pub struct Run {
    stages: Vec<Vec<Entry>>,
}

struct Entry {
    check: Box<dyn Check>,
    line: RefCell<Line>,
}

impl Run {
    pub fn new(plan: Plan) -> Self {
        let entry = |check: Box<dyn Check>, stage| Entry {
            line: RefCell::new(Line {
                stage,
                subject: check.subject(),
                state: match check.is_skipped() {
                    true => State::Skipped,
                    false => State::NotStarted,
                },
                error: None,
            }),
            check,
        };
        let stages = plan.into_iter().filter(|stage| !stage.is_empty()).zip(1..);
        let stages =
            stages.map(|(all, stage)| all.into_iter().map(|check| entry(check, stage)).collect());
        Self {
            stages: stages.collect(),
        }
    }

    /// Ends when every check has passed, or one never can. The caller bounds it, and since an
    /// attempt that is cut short records nothing, each line keeps its last real error.
    pub async fn finish(&self, pace: Pace) -> Result<(), Miss> {
        for stage in &self.stages {
            let due = stage.iter().filter(|entry| !entry.check.is_skipped());
            try_join_all(due.map(|entry| entry.repeat(pace))).await?;
        }
        Ok(())
    }

    pub fn lines(&self) -> Vec<Line> {
        let mut lines = Vec::new();
        for entry in self.stages.iter().flatten() {
            let line = entry.line.borrow().clone();
            let pending_parts = entry.check.pending_parts().into_iter();
            lines.push(line.clone());
            lines.extend(pending_parts.map(|(subject, error)| Line {
                subject,
                error: Some(one_line(&error)),
                ..line
            }));
        }
        lines
    }
}

impl Entry {
    async fn repeat(&self, pace: Pace) -> Result<(), Miss> {
        self.set(State::Pending, Some(UNANSWERED));
        while let Err(miss) = self.check.attempt(pace.request).await {
            self.set(State::Pending, Some(&miss.to_string()));
            if matches!(miss, Miss::Never(_)) {
                return Err(miss);
            }
            tokio::time::sleep(pace.interval).await;
        }
        self.set(State::Passed, None);
        Ok(())
    }

    fn set(&self, state: State, error: Option<&str>) {
        let mut line = self.line.borrow_mut();
        (line.state, line.error) = (state, error.map(one_line));
    }
}
