//! What became of each connection and UDP flow of a crowd.

use std::{
    collections::BTreeMap,
    fmt,
    io::ErrorKind,
    net::SocketAddr,
    time::{Duration, Instant},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// It makes one exchange after another.
    Busy,
    /// It makes one exchange at its start and one at its end.
    Idle,
    /// As an idle one, but it ends by itself.
    Short,
    /// A busy UDP flow. It counts a datagram that gets no answer, and sends the next.
    Udp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    /// Every byte came back right, and both sides closed in order.
    Completed,
    Reset,
    TimedOut,
    WrongBytes,
    Failed(ErrorKind),
}

#[derive(Clone, Debug)]
pub struct Fate {
    pub kind: Kind,
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// When the client saw its handshake complete, or the first answer to a UDP flow.
    pub established: Option<Instant>,
    pub ended: Instant,
    pub end: End,
    /// The longest wait for an answer, once it was established.
    pub longest_stall: Duration,
    pub exchanges: u64,
    /// The datagrams that got no answer.
    pub unanswered: u64,
}

#[derive(Debug)]
pub struct Census(pub Vec<Fate>);

impl Census {
    pub fn lost(&self) -> impl Iterator<Item = &Fate> {
        self.0.iter().filter(|fate| fate.end != End::Completed)
    }

    pub fn count(&self, kind: Kind) -> usize {
        self.0.iter().filter(|fate| fate.kind == kind).count()
    }

    pub fn longest_stall(&self) -> Duration {
        let stalls = self.0.iter().map(|fate| fate.longest_stall);
        stalls.max().unwrap_or_default()
    }

    pub fn unanswered_datagrams(&self) -> u64 {
        self.0.iter().map(|fate| fate.unanswered).sum()
    }

    #[track_caller]
    pub fn assert_none_lost(&self) {
        let lost: Vec<_> = self.lost().take(5).collect();
        assert!(!self.0.is_empty() && lost.is_empty(), "{self}\n{lost:#?}");
    }
}

impl fmt::Display for Census {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut counts = BTreeMap::<_, usize>::new();
        for fate in &self.0 {
            *counts.entry((fate.kind, fate.end)).or_default() += 1;
        }
        for ((kind, end), count) in counts {
            write!(f, "{count} {kind:?} {end:?}, ")?;
        }
        write!(
            f,
            "{} exchanges, {} unanswered datagrams, longest stall {:.0?}",
            self.0.iter().map(|fate| fate.exchanges).sum::<u64>(),
            self.unanswered_datagrams(),
            self.longest_stall()
        )
    }
}
