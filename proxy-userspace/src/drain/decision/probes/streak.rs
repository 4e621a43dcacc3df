//! The probes of one streak, and the search for a successor that goes on across streaks.

use std::{
    collections::{HashMap, VecDeque},
    net::IpAddr,
    time::Duration,
};

use crate::drain::decision::{Answer, ProbeId};

#[derive(Default)]
pub struct Streak {
    pub length: usize,
    pub needed: usize,
    /// The Pods met. For a successor, the place of its last answer.
    pub pods: HashMap<IpAddr, Option<usize>>,
    /// When the latest of its probes were sent.
    pub sent: VecDeque<Duration>,
    /// Probes count in the order of sending. Otherwise quick answers of others could fill the streak
    /// while a slow one of this Pod's is still on its way.
    pub pending: VecDeque<Pending>,
}

pub struct Pending {
    pub id: ProbeId,
    pub sent: Duration,
    /// The Pod, and whether it drains.
    pub answer: Option<(IpAddr, bool)>,
}

/// What has happened since a successor last answered.
#[derive(Default)]
pub struct Search {
    pub since: Duration,
    pub successor: Option<IpAddr>,
    pub results: u32,
    pub answered: bool,
    pub lost: bool,
}

impl Streak {
    pub fn advance(&mut self) {
        while let Some(&Pending {
            sent,
            answer: Some((pod, draining)),
            ..
        }) = self.pending.front()
        {
            self.pending.pop_front();
            self.length += 1;
            self.pods.insert(pod, (!draining).then_some(self.length));
            self.sent.push_back(sent);
        }
    }

    /// Whether a Pod that was not draining when last heard is among the last `needed` answers.
    pub fn has_successor(&self) -> bool {
        let mut places = self.pods.values().flatten();
        places.any(|place| self.length - place < self.needed)
    }
}

impl Search {
    pub fn note(&mut self, now: Duration, answer: &Answer) {
        self.results = self.results.saturating_add(1);
        match *answer {
            Answer::Elsewhere {
                pod,
                draining: false,
            } => {
                *self = Self {
                    since: now,
                    successor: Some(pod),
                    ..Self::default()
                };
            }
            Answer::Elsewhere {
                pod,
                draining: true,
            } => {
                self.successor.take_if(|successor| *successor == pod);
                self.answered = true;
            }
            Answer::Here => self.answered = true,
            Answer::Lost(_) => self.lost = true,
        }
    }
}
