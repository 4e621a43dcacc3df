//! How many dials may begin.

use std::{
    collections::HashMap,
    net::IpAddr,
    time::{Duration, Instant},
};

/// So many dials in each period, and fewer for any one caller.
pub struct RateLimit {
    period: Duration,
    for_all: u32,
    for_each: u32,
    began: Option<Instant>,
    spent: u32,
    /// Only a granted dial adds an entry, so there are at most `for_all`.
    spent_by: HashMap<IpAddr, u32>,
}

impl RateLimit {
    pub fn new(period: Duration, for_all: u32, for_each: u32) -> Self {
        Self {
            period,
            for_all,
            for_each,
            began: None,
            spent: 0,
            spent_by: HashMap::new(),
        }
    }

    pub fn grants(&mut self, caller: IpAddr, now: Instant) -> bool {
        if self.began.is_none_or(|began| now >= began + self.period) {
            (self.began, self.spent) = (Some(now), 0);
            self.spent_by.clear();
        }
        if self.spent >= self.for_all {
            return false;
        }
        let own = self.spent_by.entry(caller).or_default();
        if *own >= self.for_each {
            return false;
        }
        *own += 1;
        self.spent += 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_greedy_caller_leaves_the_rest_to_others_and_gets_more_next_period() {
        let (mut rate_limit, now) = (RateLimit::new(SECOND, 10, 6), Instant::now());
        let mut granted = |caller: u8, at| {
            let asks = (0..50).filter(|_| rate_limit.grants([10, 0, 0, caller].into(), at));
            asks.count()
        };
        assert_eq!([1, 2, 3].map(|caller| granted(caller, now)), [6, 4, 0]);
        assert_eq!(granted(1, now + SECOND), 6);
    }

    #[test]
    fn no_crowd_of_callers_outruns_the_rate_or_grows_the_table() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut rate_limit, start) = (RateLimit::new(SECOND, 10, 6), Instant::now());
            let (mut elapsed, mut granted) = (Duration::ZERO, 0);
            for _ in 0..2000 {
                elapsed += Duration::from_millis(random.u64(..20));
                let caller = random.u32(..1 << seed).to_be_bytes().into();
                granted += u64::from(rate_limit.grants(caller, start + elapsed));
                assert!(granted <= 10 * (elapsed.as_secs() + 1), "seed {seed}");
                assert!(rate_limit.spent_by.len() <= 10, "seed {seed}");
            }
            assert!(granted >= 5 * elapsed.as_secs(), "seed {seed}");
        }
    }
}
