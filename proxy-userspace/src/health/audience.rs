//! Who is asking.

use std::{fmt::Display, net::IpAddr};

/// Only loopback may change anything, or learn of targets and clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    Loopback,
    Anyone,
}

impl Audience {
    pub fn of(peer: IpAddr) -> Self {
        if peer.to_canonical().is_loopback() {
            Self::Loopback
        } else {
            Self::Anyone
        }
    }

    pub fn is_local(self) -> bool {
        self == Self::Loopback
    }

    /// Describes a failure whose cause may name a target or a client.
    pub fn tell(self, trouble: &str, cause: impl Display) -> String {
        match self {
            Self::Loopback => cause.to_string(),
            Self::Anyone => format!("{trouble}; the cause is shown to loopback only"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_known_in_every_spelling() {
        let is_local = |text: &str| Audience::of(text.parse().unwrap()).is_local();
        assert!(["127.0.0.1", "::1", "::ffff:127.0.0.1"].map(is_local) == [true; 3]);
        assert!(["10.0.0.1", "::ffff:10.0.0.1", "::127.0.0.1"].map(is_local) == [false; 3]);
    }
}
