//! The decision when a proxy may exit: a state machine with no I/O and no clock.
//!
//! Its caller gives it [`Event`]s, polls it every [`TICK`] and carries out the [`Action`]s. Times
//! count from the start of the drain. From the bottom up:
//!
//! - `bound`: how long a row of probes must be
//! - `track`: the evidence on one Service in one family
//! - `pace`: which tracks may send a probe now
//! - `nodes`: which nodes have seen the marker, and which witnesses to call now
//! - `service`: the first two tests, for one Service
//! - `work`: the third test, from scans of what is in flight
//! - `machine`: the outcome

mod bound;
mod machine;
mod nodes;
mod pace;
mod service;
#[cfg(test)]
mod tests;
mod track;
mod work;

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use hyper::Uri;
pub use machine::Drain;

pub use crate::model::survey::Check;
use crate::model::{
    Family, ServiceName,
    drain::Report,
    survey::{NodeName, Survey},
    traffic::Census,
    witness::MarkerQuery,
};

/// How often [`Drain::poll`] is meant to be called.
pub const TICK: Duration = Duration::from_millis(10);

/// A Service, as far as a drain is concerned with it.
#[derive(Clone, Debug)]
pub struct Subject {
    pub name: ServiceName,
    /// `None` skips the test for routing.
    pub check: Option<Check>,
    /// Overrides the drain's own setting.
    pub close_idle_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProbeId(u64);

/// A request for one new connection to a health URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    pub id: ProbeId,
    pub url: Uri,
    pub family: Option<Family>,
    pub time_limit: Duration,
    pub service: ServiceName,
    /// The witness that is to send it, to the URL in its own config. `None` is this Pod.
    pub via: Option<Uri>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId(pub(crate) u64);

/// A question to one node's witness.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub id: CallId,
    pub node: NodeName,
    pub address: SocketAddr,
    pub query: MarkerQuery,
    pub time_limit: Duration,
}

/// What a witness says of the marker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Testimony {
    Seen,
    /// Seen on a node whose rules may be written one Service at a time. The sync that brought the
    /// marker may have yet to reach the withdrawals.
    SeenMidSync,
    /// With what may explain it.
    Unseen(String),
    /// No evidence, for this cause.
    Silent(String),
}

/// What a listed witness says of itself. It explains, and decides nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Voice {
    pub node: String,
    pub kube_proxy: String,
}

/// Who answered a probe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Here,
    Elsewhere {
        pod: IpAddr,
        draining: bool,
    },
    /// No evidence, for this cause. It may have been on its way here.
    Lost(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// To be answered by [`Event::Probed`], [`Event::Relayed`] or [`Event::Declined`], also when
    /// it fails.
    Probe(Probe),
    /// To be answered by [`Event::Called`], also when it fails.
    Call(Call),
    /// Scan the work in flight, and answer with [`Event::Counted`].
    Census { udp_window: Duration },
    /// Reset these Services' connections that have been idle so long. Until [`Event::Closed`]
    /// answers, it is not asked again.
    CloseIdle(BTreeMap<ServiceName, Duration>),
    /// The last action.
    Finish(Report),
}

#[derive(Clone, Debug)]
pub enum Event {
    Probed(ProbeId, Answer),
    /// A listed witness has sent the probe.
    Relayed(ProbeId, Answer, Voice),
    /// A listed witness was too busy to send it.
    Declined(ProbeId),
    Called(CallId, Testimony),
    /// Without this event, no marker is waited for.
    Surveyed(Survey),
    Counted(Result<Census, String>),
    /// So many idle connections were reset.
    Closed(usize),
}
