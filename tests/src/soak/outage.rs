//! The rule for what a fault may cost.
//!
//! Only two faults stop packets, and only what *begins* during one may be lost. Nothing rests on
//! a clock: an outage starts once all that began before it has been settled.

use std::sync::{RwLock, RwLockReadGuard};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    /// The proxy's link is down, or has only just come back.
    Link,
    /// A proxy is starting with another `limits.flows` or layout, and pauses forwarding to move
    /// the table.
    Migration,
}

/// All that can ever be excused. An open connection and a wrong byte are not among it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    /// A TCP handshake and the first exchange.
    Opening,
    /// A datagram and its echo.
    Datagram,
}

#[derive(Default)]
pub struct Gate(RwLock<Option<Outage>>);

/// While it is held, no outage starts or ends.
pub type Promise<'a> = RwLockReadGuard<'a, Option<Outage>>;

impl Gate {
    /// A promise that an attempt which begins now will work, or `None` if it may be lost.
    pub fn promise(&self, attempt: Attempt) -> Option<Promise<'_>> {
        let now = self.0.read().unwrap();
        match (*now, attempt) {
            (Some(Outage::Link), _) | (Some(Outage::Migration), Attempt::Datagram) => None,
            (None, _) | (Some(Outage::Migration), Attempt::Opening) => Some(now),
        }
    }

    pub fn set(&self, outage: Option<Outage>) {
        *self.0.write().unwrap() = outage;
    }
}
