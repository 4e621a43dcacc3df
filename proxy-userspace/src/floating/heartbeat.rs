//! A heartbeat on the wire: an HMAC-SHA256, and then the JSON that it covers.
//!
//! A counter stops replays, but starts again with each process. So each process draws a session at
//! random, and a new session is believed only once it echoes a recent heartbeat of the receiver's.

#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{election::Advert, keys::Keys, version::Version};
use crate::model::floating::Rejection;

const TAG_BYTES: usize = 32;
/// About twice the most that this version sends.
pub const MAX_BYTES: usize = 2048;

#[derive(Serialize, Deserialize)]
struct Heartbeat {
    #[serde(flatten)]
    version: Version,
    from: IpAddr,
    to: IpAddr,
    stamp: Stamp,
    /// The last that the sender has had from the receiver.
    echo: Option<Stamp>,
    advert: Advert,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    session: u64,
    counter: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unheard {
    /// `None` for what a restart brings about.
    pub rejection: Option<Rejection>,
    /// If the sender is live, a heartbeat that echoes this lets it prove so.
    pub challenge: Option<Stamp>,
}

impl From<Rejection> for Unheard {
    fn from(rejection: Rejection) -> Self {
        Self {
            rejection: Some(rejection),
            challenge: None,
        }
    }
}

/// One process's end of the heartbeats.
pub struct Heartbeats {
    me: IpAddr,
    own: Stamp,
    /// Each peer's last stamp, and this member's counter when that session was first believed.
    heard: BTreeMap<IpAddr, (Stamp, u64)>,
}

impl Heartbeats {
    /// No earlier process of this member may have had the same `session`.
    pub fn new(me: IpAddr, session: u64) -> Self {
        Self {
            me,
            own: Stamp {
                session,
                counter: 0,
            },
            heard: BTreeMap::new(),
        }
    }

    pub fn seal(
        &mut self,
        keys: &Keys,
        to: IpAddr,
        advert: &Advert,
        challenge: Option<Stamp>,
    ) -> Vec<u8> {
        self.own.counter += 1;
        let heartbeat = Heartbeat {
            version: Version::OURS,
            from: self.me,
            to,
            stamp: self.own,
            echo: challenge.or(self.heard.get(&to).map(|(stamp, _)| *stamp)),
            advert: advert.clone(),
        };
        let json = serde_json::to_vec(&heartbeat).expect("every key is a text");
        [&keys.sign(&json)[..], &json].concat()
    }

    pub fn open(&mut self, keys: &Keys, from: IpAddr, datagram: &[u8]) -> Result<Advert, Unheard> {
        let parts = datagram.split_at_checked(TAG_BYTES);
        let (tag, json) =
            (parts.filter(|_| datagram.len() <= MAX_BYTES)).ok_or(Rejection::Malformed)?;
        if !keys.verify(json, tag) {
            return Err(Rejection::Key.into());
        }
        let version: Version = serde_json::from_slice(json).map_err(|_| Rejection::Malformed)?;
        if !version.is_compatible() {
            return Err(Rejection::Version.into());
        }
        let heartbeat: Heartbeat =
            serde_json::from_slice(json).map_err(|_| Rejection::Malformed)?;
        if (heartbeat.from, heartbeat.to) != (from, self.me) {
            return Err(Rejection::Replay.into());
        }
        let (stamp, known) = (heartbeat.stamp, self.heard.get(&from).copied());
        let since = match known {
            Some((last, _)) if last.session == stamp.session && stamp.counter <= last.counter => {
                return Err(Rejection::Replay.into());
            }
            Some((last, since)) if last.session == stamp.session => since,
            _ => {
                // No session that had ended by then can have seen a later counter.
                let least = known.map_or(0, |(_, since)| since);
                let is_recent =
                    |echo: Stamp| echo.session == self.own.session && echo.counter > least;
                if !heartbeat.echo.is_some_and(is_recent) {
                    return Err(Unheard {
                        rejection: known.and(heartbeat.echo).map(|_| Rejection::Replay),
                        challenge: Some(stamp),
                    });
                }
                self.own.counter
            }
        };
        self.heard.insert(from, (stamp, since));
        Ok(heartbeat.advert)
    }
}
