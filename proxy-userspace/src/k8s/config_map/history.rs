//! Tells whether the mounted file is behind the ConfigMap or ahead of it.
//!
//! The file carries no version number. But kubelet writes the ConfigMap's versions in order, if
//! late and not all of them. So a version that the API has not shown is a newer one, unless the
//! API may have skipped it.

use std::collections::VecDeque;

const REMEMBERED: usize = 256;

/// A config's hash. Bad configs are all alike, since none of them is ever in force.
pub type Version = Option<String>;

pub struct History {
    newest: Version,
    /// What the API has shown and the file has yet to, oldest first.
    awaited: VecDeque<Shown>,
}

struct Shown {
    version: Version,
    /// Versions just before it may have been missed.
    after_gap: bool,
}

impl History {
    pub fn new(file: Version) -> Self {
        Self {
            newest: file,
            awaited: VecDeque::new(),
        }
    }

    /// Says whether this is news. `unbroken` means that no version since the last was missed.
    pub fn api_shows(&mut self, version: Version, unbroken: bool) -> bool {
        if !unbroken && version == self.newest {
            return false;
        }
        if self.awaited.len() == REMEMBERED {
            self.awaited.pop_front();
            self.awaited[0].after_gap = true;
        }
        self.newest.clone_from(&version);
        let after_gap = !unbroken;
        self.awaited.push_back(Shown { version, after_gap });
        true
    }

    /// Whether the file has come to all that the API has shown.
    pub fn file_is_current(&self) -> bool {
        self.awaited.is_empty()
    }

    /// Says whether the file has merely come to a version that the API showed before.
    pub fn file_catches_up(&mut self, version: &Version) -> bool {
        let place = self
            .awaited
            .iter()
            .position(|shown| shown.version == *version);
        if let Some(place) = place {
            self.awaited.drain(..=place);
        }
        place.is_some()
    }

    /// For a version that did not catch up: says whether it is newer than all the API has shown.
    pub fn file_overtakes(&mut self, version: Version) -> bool {
        let is_newer = self.awaited.iter().all(|shown| !shown.after_gap);
        if is_newer {
            *self = Self::new(version);
        }
        is_newer
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn v(number: u32) -> Version {
        Some(number.to_string())
    }

    fn file_applies(history: &mut History, number: u32) -> bool {
        !history.file_catches_up(&v(number)) && history.file_overtakes(v(number))
    }

    #[test]
    fn with_no_api_every_edit_of_the_file_applies() {
        let mut history = History::new(v(0));
        assert!([1, 2, 1].iter().all(|&n| file_applies(&mut history, n)));
    }

    #[test]
    fn the_file_takes_over_where_the_api_left_off() {
        let mut history = History::new(v(0));
        assert!(!history.api_shows(v(0), false));
        assert!([1, 2, 3].iter().all(|&n| history.api_shows(v(n), true)));
        let applied = [1, 4, 2].map(|n| file_applies(&mut history, n));
        assert_eq!(applied, [false, true, true]);
    }

    #[test]
    fn an_edit_that_was_undone_does_not_come_back_through_the_file() {
        let mut history = History::new(v(0));
        assert!([1, 0].iter().all(|&n| history.api_shows(v(n), true)));
        assert!(!file_applies(&mut history, 1));
    }

    #[test]
    fn a_lagging_file_never_rolls_the_config_back() {
        let mut overtaken = 0;
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut history = History::new(v(0));
            let (mut stored, mut file, mut in_force, mut watching) = (0, 0, 0, false);
            for _ in 0..400 {
                match random.u8(..8) {
                    0 => watching = false,
                    1 => {
                        history.api_shows(v(stored), false);
                        (in_force, watching) = (stored, true);
                    }
                    2 | 3 if file < stored => {
                        file = random.u32(file + 1..=stored);
                        if file_applies(&mut history, file) {
                            assert!(file > in_force, "seed {seed}: {file} after {in_force}");
                            (in_force, overtaken) = (file, overtaken + 1);
                        }
                    }
                    _ => {
                        stored += 1;
                        if watching && history.api_shows(v(stored), true) {
                            in_force = stored;
                        }
                    }
                }
            }
        }
        assert!(overtaken > 500, "the file led only {overtaken} times");
    }
}
