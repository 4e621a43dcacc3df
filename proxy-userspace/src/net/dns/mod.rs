//! DNS names, by the Pod's `/etc/hosts` and `/etc/resolv.conf`.
//!
//! `server` asks one question, `servers` takes it from one to the next, and `search` walks the
//! search list with it. `resolver` follows the two files, which `conf` reads, and `names` repeats
//! the lookups as their answers expire.

mod conf;
mod names;
mod resolver;
mod search;
mod server;
mod servers;
#[cfg(test)]
mod tests;

use std::{net::IpAddr, time::Duration};

use hickory_resolver::proto::rr::Name;
pub use names::{Names, Purpose};
pub use resolver::Resolver;
use tokio::time::Instant;

/// Why a name has no address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unresolved {
    #[error("the name lookup has not answered")]
    Pending,
    /// The resolver has answered, and its answer holds for `ttl`.
    #[error("the name {}", if *.exists { "has no address" } else { "does not exist" })]
    Denied { exists: bool, ttl: Duration },
    /// Nothing was learned about the name.
    #[error("the name lookup failed: {0}")]
    Failed(String),
}

/// A good answer.
#[derive(Clone, Debug)]
struct Found {
    /// Sorted, so that a rotated answer is no change, and never empty.
    addresses: Vec<IpAddr>,
    ttl: Duration,
    /// The name as the search list completed it; `None` for one from the hosts file.
    source: Option<Name>,
    /// When the search list was last walked from its start.
    searched: Instant,
}

impl Found {
    fn new(mut addresses: Vec<IpAddr>, ttl: Duration, source: Option<Name>) -> Self {
        addresses.sort();
        addresses.dedup();
        Self {
            addresses,
            ttl,
            source,
            searched: Instant::now(),
        }
    }
}
