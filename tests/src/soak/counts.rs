//! The clients' own count.

use std::{collections::BTreeMap, fmt, io};

use serde::Serialize;

/// A series of the proxy's: its name, and the label that it has beside `service`.
pub type Series = (&'static str, (&'static str, &'static str));

pub const TCP_FLOWS: Series = ("outfall_connections_total", ("protocol", "tcp"));
pub const UDP_FLOWS: Series = ("outfall_connections_total", ("protocol", "udp"));
pub const PACKETS: [Series; 2] = directions("outfall_packets_total");
pub const BYTES: [Series; 2] = directions("outfall_bytes_total");

pub(super) const IN_USE: &str = "open connection";

const fn directions(name: &'static str) -> [Series; 2] {
    [
        (name, ("direction", "to_target")),
        (name, ("direction", "to_client")),
    ]
}

/// What a counter may show. A client cannot know how far a lost packet got, so each widens this.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Bounds {
    pub least: u64,
    /// `None` where headers and retransmissions come on top.
    pub most: Option<u64>,
}

impl Bounds {
    pub fn contains(&self, count: u64) -> bool {
        self.least <= count && self.most.is_none_or(|most| count <= most)
    }
}

impl fmt::Display for Bounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.most {
            None => write!(f, "at least {}", self.least),
            Some(most) if most == self.least => write!(f, "{most}"),
            Some(most) => write!(f, "{} to {most}", self.least),
        }
    }
}

/// What became of one Service's traffic.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Counts {
    /// Connections or datagrams.
    pub attempts: u64,
    /// Payload that came back and was compared.
    pub verified_bytes: u64,
    /// Attempts that began in an outage, and failed.
    pub excused: u64,
    /// All other failures, by cause.
    pub lost: BTreeMap<String, u64>,
    /// The longest that a handshake and its first exchange took, outside a link's outage.
    pub slowest_opening_ms: u64,
    /// Connections that are past their first exchange, and not closed yet.
    #[serde(skip)]
    pub open: u64,
    #[serde(skip)]
    pub expected: BTreeMap<Series, Bounds>,
}

impl Counts {
    /// The connections that failed after their first exchange.
    pub fn broken(&self) -> u64 {
        let causes = self
            .lost
            .iter()
            .filter(|(cause, _)| cause.starts_with(IN_USE));
        causes.map(|(_, count)| count).sum()
    }

    /// Notes an amount that the proxy has counted for sure, or else may have.
    pub(super) fn expect(&mut self, series: Series, amount: u64, sure: bool) {
        let bounds = self.expected.entry(series).or_default();
        bounds.least += if sure { amount } else { 0 };
        *bounds.most.get_or_insert(0) += amount;
    }

    pub(super) fn streamed(&mut self, bytes: u64) {
        self.verified_bytes += bytes;
        for series in BYTES {
            self.expected.entry(series).or_default().least += bytes;
        }
    }

    pub(super) fn fail(&mut self, stage: &str, error: &io::Error, in_outage: bool) {
        if in_outage && error.kind() != io::ErrorKind::InvalidData {
            self.excused += 1;
        } else {
            *self.lost.entry(format!("{stage}: {error}")).or_default() += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lost_attempt_leaves_a_counter_any_room() {
        let mut counts = Counts::default();
        let within =
            |counts: &Counts| [4, 5, 6, 7].map(|n| counts.expected[&TCP_FLOWS].contains(n));
        counts.expect(TCP_FLOWS, 5, true);
        assert_eq!(within(&counts), [false, true, false, false]);
        counts.expect(TCP_FLOWS, 1, false);
        assert_eq!(within(&counts), [false, true, true, false]);
    }

    #[test]
    fn no_outage_excuses_a_wrong_byte() {
        let mut counts = Counts::default();
        counts.fail("opening", &io::ErrorKind::ConnectionRefused.into(), true);
        counts.fail("opening", &io::ErrorKind::InvalidData.into(), true);
        assert_eq!((counts.excused, counts.lost.len()), (1, 1));
    }
}
