//! The kinds of traffic. Each has a Service of its own, so that its counters are its own.

use std::time::Duration;

use crate::{Lab, Service, TARGET_PORT};

/// The target's port at which it closes first, after [`Load::MESSAGE`](crate::Load::MESSAGE) bytes.
pub const CLOSING_PORT: u16 = TARGET_PORT + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Connections that keep exchanging for up to this long, or else to the end of the run.
    Streams(Option<Duration>),
    /// Connections of one exchange, which the client closes.
    Requests,
    /// Connections of one exchange, which the target closes.
    Answers,
    /// UDP flows of a few datagrams.
    Datagrams,
}

/// Clients take turns between IPv4 and IPv6, so half of a lane is translated.
#[derive(Clone, Copy, Debug)]
pub struct Lane {
    pub name: &'static str,
    pub port: u16,
    pub shape: Shape,
    pub ipv6_target: bool,
    pub clients: u32,
    /// A client's mean rest between two exchanges.
    pub rest: Duration,
    /// It sits out the outages that could cost it something, so its counters must be exact.
    pub sheltered: bool,
}

impl Lane {
    const fn new(name: &'static str, port: u16, shape: Shape, clients: u32, rest_ms: u64) -> Self {
        Self {
            name,
            port,
            shape,
            // Neighbours in a list differ.
            ipv6_target: port % 2 == 1,
            clients,
            rest: Duration::from_millis(rest_ms),
            sheltered: false,
        }
    }

    const fn sheltered(mut self) -> Self {
        self.sheltered = true;
        self
    }

    /// Connections that last the whole run.
    pub const fn lasting(clients: u32) -> Self {
        Self::new("lasting", 10_010, Shape::Streams(None), clients, 1000)
    }

    pub const PASSING: Self = {
        let shape = Shape::Streams(Some(Duration::from_secs(20)));
        Self::new("passing", 10_011, shape, 30, 500)
    };
    pub const REQUESTS: Self = Self::new("requests", 10_012, Shape::Requests, 4, 200);
    pub const ANSWERS: Self = Self::new("answers", 10_013, Shape::Answers, 8, 200);
    pub const DATAGRAMS: Self = Self::new("datagrams", 10_014, Shape::Datagrams, 8, 100);
    pub const EXACT_TCP: Self = Self::new("exact-tcp", 10_015, Shape::Requests, 2, 200).sheltered();
    pub const EXACT_UDP: Self =
        Self::new("exact-udp", 10_017, Shape::Datagrams, 2, 500).sheltered();

    pub(super) fn service(&self, lab: &Lab) -> Service {
        let target = match self.ipv6_target {
            true => lab.target.address6(),
            false => lab.target.address(),
        };
        let service = lab.service(self.name).set("target", target.to_string());
        match self.shape {
            Shape::Datagrams => service.udp(self.port, TARGET_PORT),
            Shape::Answers => service.tcp(self.port, CLOSING_PORT),
            Shape::Streams(_) | Shape::Requests => service.tcp(self.port, TARGET_PORT),
        }
    }
}
