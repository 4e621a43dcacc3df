//! Moves and crashes among three members that share floating addresses.

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

use crate::floating::{Crowd, Fault, Group, Trial, Verdict};

/// Deals the faults in shuffled rounds: one in full, and more until the run is `length` old.
pub(super) fn run(length: Duration, seed: u64, tell: impl Fn(Duration, &dyn Debug)) -> Verdict {
    let (began, mut group) = (Instant::now(), Group::new(3));
    // Nothing would excuse what a false alarm costs.
    group.interval = Duration::from_secs(1);
    let crowd = Crowd {
        per_second: 20,
        ..Crowd::to(group.fronts())
    };
    let config = group.config();
    let mut trial = Trial::start(group, config, crowd);

    let (mut deck, mut random) = (Fault::ALL, fastrand::Rng::with_seed(seed));
    for turn in (0..).take_while(|&turn| turn < Fault::ALL.len() || began.elapsed() < length) {
        if turn % deck.len() == 0 {
            random.shuffle(&mut deck);
        }
        let fault = deck[turn % deck.len()];
        tell(began.elapsed(), &fault);
        trial.inflict(fault);
    }
    trial.finish()
}
