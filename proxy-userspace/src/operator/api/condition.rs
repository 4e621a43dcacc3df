//! Conditions, in the form that `kubectl wait` reads.

use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Truth {
    True,
    False,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    pub r#type: String,
    pub status: Truth,
    pub reason: String,
    pub message: String,
    /// The generation of the spec that this is about.
    pub observed_generation: i64,
    #[schemars(extend("format" = "date-time"))]
    pub last_transition_time: String,
}

/// Why something is not ready: the reason and the message of its condition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NotReady {
    pub reason: &'static str,
    pub message: String,
}

impl NotReady {
    pub fn new(reason: &'static str, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { reason, message }
    }
}

impl Condition {
    pub const READY: &str = "Ready";
    const MESSAGE_CHARS: usize = 2048;

    /// It lacks its generation and time until it is [`stamped`](Self::stamped).
    pub fn new(kind: &str, holds: bool, reason: &str, message: impl AsRef<str>) -> Self {
        Self {
            r#type: kind.to_owned(),
            status: if holds { Truth::True } else { Truth::False },
            reason: reason.to_owned(),
            message: message.as_ref().chars().take(Self::MESSAGE_CHARS).collect(),
            observed_generation: 0,
            last_transition_time: String::new(),
        }
    }

    pub fn not_ready(why: &NotReady) -> Self {
        Self::new(Self::READY, false, why.reason, &why.message)
    }

    /// `Ready`, for what a group carries.
    pub fn serving(group: &str) -> Self {
        let how = format!("ProxyGroup {group} carries its traffic");
        Self::new(Self::READY, true, "Serving", how)
    }

    /// One whose status is as `before` keeps its time, so that an unchanged list compares equal.
    pub fn stamped(
        conditions: impl IntoIterator<Item = Self>,
        before: &[Self],
        generation: Option<i64>,
        now: Timestamp,
    ) -> Vec<Self> {
        let stamp = |new: Self| Self {
            observed_generation: generation.unwrap_or_default(),
            last_transition_time: match Self::find(before, &new.r#type) {
                Some(old) if old.status == new.status => old.last_transition_time.clone(),
                _ => format!("{now:.0}"),
            },
            ..new
        };
        conditions.into_iter().map(stamp).collect()
    }

    pub fn find<'a>(conditions: &'a [Self], kind: &str) -> Option<&'a Self> {
        conditions.iter().find(|condition| condition.r#type == kind)
    }

    pub fn holds(&self) -> bool {
        self.status == Truth::True
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_of_status_moves_the_transition_time() {
        let stamp = |holds, reason, before: &[Condition], second| {
            let now = Timestamp::new(second, 5).unwrap();
            let ready = Condition::new(Condition::READY, holds, reason, "");
            Condition::stamped([ready], before, Some(second), now)
        };
        let first = stamp(false, "Starting", &[], 1);
        let second = stamp(false, "Waiting", &first, 2);
        assert_eq!(second[0].last_transition_time, "1970-01-01T00:00:01Z");
        assert_eq!(second[0].observed_generation, 2);
        let third = stamp(true, "Serving", &second, 3);
        assert_eq!(third[0].last_transition_time, "1970-01-01T00:00:03Z");
    }
}
