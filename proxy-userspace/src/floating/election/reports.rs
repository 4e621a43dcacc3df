//! What the election says to people: in the status, to a drain, and to `outfall move`.

use std::{net::IpAddr, time::Duration};

use super::{Advert, Election, MoveRequest, Priority, State, backup::QUIET};
use crate::model::floating::{Departure, FloatingStatus, Role};

/// How long a standby that leaves waits for the next one to get its copy.
const REPLACEMENT: Duration = Duration::from_secs(30);

/// Why the addresses cannot be moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("this member hears of no owner")]
    NoOwner,
    #[error("{0} is not listed in floating.members")]
    NoMember(IpAddr),
    #[error("{0} cannot take over: it is silent, draining or cordoned, or a link of its is down")]
    Unable(IpAddr),
    #[error(
        "no other member can take over: each is silent, draining or cordoned, or has a link down"
    )]
    NoSuccessor,
}

impl Election {
    /// The owner and what it says, be it this member or another.
    fn owner(&self) -> Option<(IpAddr, &Advert)> {
        match self.own.state {
            State::Owner => Some((self.me, &self.own)),
            _ => self.other_owner(),
        }
    }

    /// The fields that the election knows.
    pub fn status(&self) -> FloatingStatus {
        let (owner, advert) = self.owner().unzip();
        let advert = advert.cloned().unwrap_or_default();
        let standby = advert.standby.or(advert.candidate);
        let is_listed = self.members.contains(&self.me);
        FloatingStatus {
            member: is_listed.then_some(self.me),
            role: match self.own.state {
                State::Owner => Role::Owner,
                State::Yielding => Role::Yielding,
                State::Backup if standby == Some(self.me) => Role::Standby,
                State::Backup => Role::Backup,
            },
            owner,
            standby,
            in_sync: advert.in_sync,
            announced: advert.announced,
            epoch: self.own.epoch,
            ..FloatingStatus::default()
        }
    }

    /// Asks for a move, until the epoch changes or it is [withdrawn](Self::withdraw_request).
    /// Returns the owner that is asked.
    pub fn request_move(&mut self, to: Option<IpAddr>) -> Result<IpAddr, Refusal> {
        let (owner, advert) = self.owner().ok_or(Refusal::NoOwner)?;
        // One with a lower priority would only hand the addresses back.
        let least = advert.priority.max(Priority::Reluctant);
        let members = self.eligible().chain([(self.me, &self.own)]);
        let able = members.filter(|(address, other)| *address != owner && other.priority >= least);
        let able: Vec<IpAddr> = able.map(|(address, _)| address).collect();
        match to {
            Some(to) if to == owner => return Ok(owner),
            Some(to) if !self.members.contains(&to) => return Err(Refusal::NoMember(to)),
            Some(to) if !able.contains(&to) => return Err(Refusal::Unable(to)),
            None if able.is_empty() => return Err(Refusal::NoSuccessor),
            _ => {}
        }
        let epoch = advert.epoch;
        self.own.request = Some(MoveRequest { epoch, to });
        Ok(owner)
    }

    pub fn withdraw_request(&mut self) {
        self.own.request = None;
    }

    /// What keeps this member from exiting. A standby is held only if it `is_leaving`.
    pub fn departure(&self, now: Duration, is_leaving: bool, moved_flows: u64) -> Departure {
        let owner = self.own.owner;
        let others = self
            .eligible()
            .filter(|(address, _)| Some(*address) != owner);
        let mut willing = others.filter(|(_, advert)| advert.priority > Priority::Leaving);
        let next = self.own.candidate.or(self.own.standby);
        let successor = willing.clone().find(|(address, _)| Some(*address) == next);
        let successor = successor
            .or_else(|| willing.next())
            .map(|(address, _)| address);
        let awaits_replacement = is_leaving
            && self.following.standby_of.is_some()
            && now < self.leaving_since.unwrap_or(now) + REPLACEMENT;
        Departure::Moving(match (self.own.state, successor, self.other_owner()) {
            (State::Owner, None, _) => return Departure::NoSuccessor,
            (State::Owner, Some(next), _) if self.own.in_sync => {
                format!("the floating addresses have yet to move to {next}")
            }
            (State::Owner, Some(next), _) => {
                format!("{next} has yet to get the flows of the floating addresses")
            }
            (State::Yielding, _, None) => "the next owner has fallen silent".into(),
            (State::Yielding, _, Some((owner, advert))) if !advert.announced => {
                format!("{owner} has yet to announce the floating addresses")
            }
            (State::Yielding, ..) if now < self.following.quiet_from + QUIET => {
                "packets for the floating addresses came here within the last second".into()
            }
            (State::Yielding, _, Some((owner, _))) => {
                format!("{owner} has yet to confirm the last changes to the flows")
            }
            (State::Backup, Some(_), _) if awaits_replacement => {
                "this member is the standby, until the next has the flows".into()
            }
            (State::Backup, ..) => return Departure::Free { moved_flows },
        })
    }
}
