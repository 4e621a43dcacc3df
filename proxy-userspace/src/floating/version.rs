//! The version of the members' protocol, which both heartbeats and streams carry.
//!
//! A release may add fields and messages under a new `version`, and older ones pass over them. It
//! raises `oldest` only for a change that they would get wrong, one release after all can read it.
//! A new value of an advert's enums is such a change.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub version: u32,
    /// The oldest version that the sender can work with.
    pub oldest: u32,
}

impl Version {
    pub const OURS: Self = Self {
        version: 1,
        oldest: 1,
    };

    pub fn is_compatible(self) -> bool {
        self.oldest <= Self::OURS.version && self.version >= Self::OURS.oldest
    }
}
