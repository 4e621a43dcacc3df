//! The election on virtual time.
//!
//! A `world` has a few `host`s, joined by a `network` for heartbeats and by `streams` for flows. It
//! takes `events`, and `checks` judges each step. `simulation` draws the events from a seed, and
//! `stories` and `reports` choose them.

mod checks;
mod events;
mod host;
mod network;
mod reports;
mod simulation;
mod stories;
mod streams;
mod world;

use std::{net::IpAddr, time::Duration};

const INTERVAL: Duration = ms(100);
/// One step of virtual time, and the least that a message takes.
const TICK: Duration = ms(20);

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn address(host: usize) -> IpAddr {
    IpAddr::from([192, 0, 2, host as u8])
}

fn index(address: IpAddr) -> usize {
    match address {
        IpAddr::V4(address) => address.octets()[3].into(),
        IpAddr::V6(_) => unreachable!("every host has an IPv4 address"),
    }
}
