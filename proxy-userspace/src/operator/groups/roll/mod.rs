//! Which Pod a roll touches next, with no I/O and no clock.
//!
//! The decision keeps no memory: the Pods alone say how far a roll has come, so another leader
//! goes on where the last one stopped.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;

/// How a Pod differs from the template.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drift {
    None,
    /// In the proxy's image alone, which can change in place.
    Image,
    Template,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    /// Ready for long enough to take another's place.
    Serving,
    /// Ready, but only just.
    Settling,
    /// It works, and has turned unready because its node is cordoned or marked for removal.
    Shedding,
    Starting,
    /// It is not ready, for this cause.
    Failing(String),
    /// Its image is changed, and the old container has yet to stop.
    Restarting,
    Leaving,
    /// Its node does not report, so nothing that is done to it would have an effect.
    Lost,
}

/// What a Pod does for the floating addresses. A roll takes them in this order, so that the
/// addresses move once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Duty {
    None,
    Standby,
    Owner,
    /// No standby is in sync with it.
    SoleOwner,
}

/// A Pod of the group's workload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub name: String,
    /// In a StatefulSet.
    pub ordinal: Option<u32>,
    pub drift: Drift,
    pub health: Health,
    pub duty: Duty,
}

/// How many Pods a group should have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Replicas(u32),
    /// One on each of this many nodes.
    Nodes(u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Done,
    /// Change this Pod's image in place.
    Upgrade(String),
    /// Delete this Pod.
    Replace(String),
    Wait(String),
    /// Waiting alone is unlikely to help.
    Stalled(String),
}

impl Size {
    pub fn count(self) -> u32 {
        match self {
            Self::Replicas(count) | Self::Nodes(count) => count,
        }
    }
}

impl Member {
    /// Whether it is among the first `count` of a StatefulSet, or of a DaemonSet.
    pub fn is_within(&self, count: u32) -> bool {
        self.ordinal.is_none_or(|ordinal| ordinal < count)
    }

    fn is_ready(&self) -> bool {
        matches!(self.health, Health::Serving | Health::Settling)
    }

    fn is_down(&self) -> bool {
        matches!(self.health, Health::Starting | Health::Failing(_))
    }

    fn renewal(&self) -> Step {
        match self.drift {
            Drift::Image => Step::Upgrade(self.name.clone()),
            _ => Step::Replace(self.name.clone()),
        }
    }
}

/// How many Pods the workload needs now. A StatefulSet makes a Pod anew only when the old one has
/// gone, so an extra replica stands in while none of the regular ones can take new connections.
pub fn needed(size: Size, members: &[Member]) -> u32 {
    let Size::Replicas(replicas @ 1..) = size else {
        return size.count();
    };
    let regular = || members.iter().filter(|pod| pod.is_within(replicas));
    let is_extra = |pod: &Member| pod.ordinal == Some(replicas) && pod.health != Health::Leaving;
    let is_alone_and_due = replicas == 1 && regular().any(|pod| pod.drift != Drift::None);
    let wants_extra = if members.iter().any(is_extra) {
        is_alone_and_due || regular().all(|pod| pod.health != Health::Serving)
    } else if regular().any(Member::is_ready) {
        is_alone_and_due
    } else {
        regular().any(|pod| pod.health == Health::Leaving)
    };
    replicas + u32::from(wants_extra)
}

/// The next step, once the workload has the template and [`needed`] replicas.
pub fn next(size: Size, members: &[Member]) -> Step {
    let needed = needed(size, members);
    let mut staying: Vec<_> = members.iter().filter(|pod| pod.is_within(needed)).collect();
    staying.sort_by_key(|pod| (pod.duty, Reverse((pod.ordinal, &pod.name))));
    let find = |wanted: &dyn Fn(&Member) -> bool| staying.iter().copied().find(|pod| wanted(pod));

    // This comes first, so that a bad change reaches one Pod and no more.
    for member in staying.iter().filter(|pod| pod.drift == Drift::None) {
        if let Health::Failing(cause) = &member.health {
            return Step::Stalled(format!("Pod {} is not ready: {cause}", member.name));
        }
    }
    for Member {
        name,
        drift,
        health,
        ..
    } in &staying
    {
        return Step::Wait(match (health, drift) {
            (Health::Leaving, _) => format!("Pod {name} is draining"),
            (Health::Restarting, _) => format!("Pod {name} is handing over to its new image"),
            (Health::Starting | Health::Settling, Drift::None) => format!("Pod {name} is starting"),
            _ => continue,
        });
    }
    if staying.len() < needed as usize {
        return Step::Wait(format!("{} of {needed} Pods exist", staying.len()));
    }

    // It takes no new connection as it is, so this is how a mended class or image gets through.
    if let Some(down) = find(&|pod| pod.drift != Drift::None && pod.is_down()) {
        return down.renewal();
    }
    let is_due = |pod: &Member| pod.drift != Drift::None && pod.is_within(size.count());
    let can_go = |pod: &Member| {
        let stands_in = |other: &Member| other.name != pod.name && other.health == Health::Serving;
        pod.health == Health::Shedding || (pod.is_ready() && find(&stands_in).is_some())
    };
    if let Some(member) = find(&|pod| is_due(pod) && can_go(pod)) {
        return match member.duty {
            Duty::SoleOwner => Step::Wait(format!(
                "Pod {} owns the addresses, and waits for a standby that is in sync",
                member.name
            )),
            _ => member.renewal(),
        };
    }
    let Some(Member { name, health, .. }) = find(&is_due) else {
        return Step::Done;
    };
    if *health == Health::Lost {
        Step::Stalled(format!("the node of Pod {name} does not report"))
    } else if find(&|pod| pod.health == Health::Settling).is_some() {
        Step::Wait(format!("Pod {name} waits for another to be ready"))
    } else {
        Step::Stalled(format!(
            "no other proxy is ready to stand in for Pod {name}; add one, or delete the Pod and accept a gap"
        ))
    }
}
