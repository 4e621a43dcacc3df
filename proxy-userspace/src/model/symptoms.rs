//! What a proxy tells the operator, so that a team learns why its connections fail.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::traffic::{ClientPod, ServiceReading};

/// What has become of the attempts to connect. Totals outlive the process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Attempts {
    /// The flows that no longer await the target's answer, failed ones included. It can dip.
    pub settled: u64,
    /// By the target.
    pub refused: u64,
    /// They timed out, or the target was unreachable.
    pub unanswered: u64,
    /// The client is outside `allowFrom`.
    pub not_allowed: u64,
    /// A policy's destination is outside the group's limits.
    pub forbidden: u64,
}

/// A client that the proxy has turned down in the last seconds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Denial {
    pub client: IpAddr,
    /// Only a wrapped client has this and the next.
    #[serde(flatten)]
    pub pod: Option<ClientPod>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub destination: Option<SocketAddr>,
}

/// Why a Service is down, with no word of its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DownCause {
    NoSuchName,
    /// The name exists, with other records.
    NoAddress,
    /// The name has an address that no target may have, such as loopback.
    BadAddress,
    LookupFailed,
    /// A route or a source address is missing, as a rule.
    #[serde(other)]
    Other,
}

impl Attempts {
    pub fn of(reading: &ServiceReading) -> Self {
        let [(_, refused), (_, timed_out), (_, unreachable)] = reading.connect_failures;
        Self {
            settled: reading.settled,
            refused,
            unanswered: timed_out + unreachable,
            not_allowed: reading.dropped("not_allowed"),
            forbidden: reading.dropped("forbidden"),
        }
    }

    pub fn is_zero(&self) -> bool {
        *self == Self::default()
    }

    /// Raises each total to that of `later`, and gives the growth.
    pub fn advance(&mut self, later: &Self) -> Self {
        let grow = |total: &mut u64, later: u64| {
            let growth = later.saturating_sub(*total);
            *total += growth;
            growth
        };
        Self {
            settled: grow(&mut self.settled, later.settled),
            refused: grow(&mut self.refused, later.refused),
            unanswered: grow(&mut self.unanswered, later.unanswered),
            not_allowed: grow(&mut self.not_allowed, later.not_allowed),
            forbidden: grow(&mut self.forbidden, later.forbidden),
        }
    }
}
