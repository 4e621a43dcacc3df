//! How many probes in a row must miss this Pod. `docs/concepts/draining.md` has the derivation.

/// The accepted chance of wrongly clearing a Service, over a whole drain.
pub const RISK: f64 = 1e-6;

/// The risk is halved three times: for two families, for the first and the final streak, and for
/// backends that the streak has not met.
const SHARES: f64 = 8.0;

/// The length of streak `number` (from 1) once `others` other Pods have answered in it.
pub fn streak_length(risk: f64, number: u64, others: usize) -> usize {
    // Streak r gets 1/(r(r+1)) of the risk, and those shares add up to 1.
    let r = number as f64;
    let exponent = (SHARES * r * (r + 1.0) / risk).ln();
    let backends = others.max(1) as f64 + 1.0;
    (backends * exponent).ceil().max(1.0) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The union bound on a streak's missing one of `n` backends, over the numbers of others met.
    fn miss_chance(n: usize, number: u64) -> f64 {
        let mut ln_choices = 0.0;
        let term = |k: usize| {
            ln_choices += ((n - k) as f64 / k as f64).ln();
            let length = streak_length(RISK, number, k) as f64;
            (ln_choices + length * (k as f64 / n as f64).ln()).exp()
        };
        (1..n).map(term).sum()
    }

    #[test]
    fn a_streak_keeps_to_its_share_though_it_has_not_met_every_backend() {
        for n in (2..=300).chain([1000, 5000, 100_000]) {
            for number in [1, 2, 50, 100_000] {
                let share = RISK / 4.0 / (number * (number + 1)) as f64;
                assert!(
                    miss_chance(n, number) <= share,
                    "{n} backends, streak {number}"
                );
            }
        }
    }

    #[test]
    fn streaks_are_as_long_as_the_manual_says() {
        let lengths = |number| [1, 9, 99].map(|others| streak_length(RISK, number, others));
        assert_eq!(lengths(1), [34, 166, 1659]);
        assert_eq!(lengths(10), [42, 206, 2060]);
        assert_eq!(lengths(1000), [60, 298, 2972]);
    }
}
