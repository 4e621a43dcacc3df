//! The same seeded networks and traffic through Outfall and through nftables DNAT and SNAT.
//!
//! Packets are made by hand and sent one at a time. After each, the client and the target must
//! have seen the same behind both, but for the [deliberate differences](deliberate).

mod deliberate;
mod network;
mod observation;
mod testbed;
mod traffic;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    thread,
};

use deliberate::{ANY, Case, DIFFERENCES, Difference, PARTIAL};
use network::Network;
use nix::{
    sched::{CpuSet, sched_getcpu, sched_setaffinity},
    unistd::Pid,
};
use observation::Observation;
use testbed::Testbed;

use crate::networks::site::Nat;

const EPISODES: u16 = 100;
const FIRST_CLIENT_PORT: u16 = 2_000;

#[derive(Default)]
struct Findings {
    /// For each kind of mismatch, how often it came and its first example.
    mismatches: BTreeMap<String, (usize, String)>,
    /// The deliberate differences that were met.
    met: BTreeSet<&'static str>,
    /// How many packets the ends saw alike.
    alike: usize,
}

impl Findings {
    /// Plays a seed's traffic to nftables and to `candidate`, step by step.
    fn compare(&mut self, seed: u64, mut candidate: Testbed, differences: &[Difference]) {
        let network = &Network::new(seed);
        let mut reference = Testbed::new(network, Nat::Nftables);
        on_one_processor(|| {
            for number in 0..EPISODES {
                reference.begin_episode(FIRST_CLIENT_PORT + number);
                candidate.begin_episode(FIRST_CLIENT_PORT + number);
                let steps = traffic::episode(network, seed << 16 | u64::from(number));
                for (index, step) in steps.iter().enumerate() {
                    let (case, mut expected) = (Case { network, step }, reference.play(step, 0));
                    for difference in differences {
                        let before = expected.clone();
                        (difference.apply)(&case, &mut expected);
                        if expected != before {
                            self.met.insert(difference.name);
                        }
                    }
                    // A run that has failed need not wait for each packet that it lacks.
                    let patient = self.mismatches.is_empty();
                    let seen = candidate.play(step, if patient { expected.len() } else { 0 });
                    let place = format!("seed {seed}, episode {number}, step {index}");
                    self.record(&place, &case, &expected, &seen);
                }
            }
        });
    }

    fn record(&mut self, place: &str, case: &Case, expected: &[Observation], seen: &[Observation]) {
        let Case { network, step } = case;
        let kinds = mismatches(expected, seen);
        self.alike += if kinds.is_empty() { seen.len() } else { 0 };
        for kind in kinds {
            let oddity = format!("{:?}", step.oddity);
            let oddity = oddity.split('(').next().unwrap_or_default();
            let kind = format!("{kind} ({:?}, oddity {oddity})", network.family);
            let example = || {
                format!(
                    "{place}\n  {network:?}\n  {step:?}\n  expected {expected:?}\n  seen     {seen:?}"
                )
            };
            let entry = self.mismatches.entry(kind);
            entry.or_insert_with(|| (0, example())).0 += 1;
        }
    }

    #[track_caller]
    fn assert_alike(&self) {
        for (kind, (count, example)) in &self.mismatches {
            println!("{count} times, {kind}: {example}\n");
        }
        let kinds: Vec<_> = self.mismatches.keys().collect();
        assert!(kinds.is_empty(), "{kinds:#?}");
        assert!(self.alike > 5 * usize::from(EPISODES), "{}", self.alike);
    }
}

/// Names each way in which `seen` is not as `expected`.
fn mismatches(expected: &[Observation], seen: &[Observation]) -> Vec<String> {
    let outline = |observations: &[Observation]| {
        let line = |observation: &Observation| {
            format!(
                "{} to the {}",
                observation["protocol"], observation["receiver"]
            )
        };
        observations.iter().map(line).collect::<Vec<_>>()
    };
    if outline(expected) != outline(seen) {
        return vec![format!("{:?} for {:?}", outline(seen), outline(expected))];
    }
    let pairs = expected.iter().zip(seen);
    let fields = pairs.flat_map(|(expected, seen)| {
        let names: BTreeSet<_> = expected.keys().chain(seen.keys()).collect();
        let differs = |name: &&&str| match expected.get(**name) {
            Some(wanted) => wanted != ANY && Some(wanted) != seen.get(**name),
            None => !expected.contains_key(PARTIAL),
        };
        let names = names.into_iter().filter(differs);
        names.map(|name| format!("{name} of {}", seen["protocol"]))
    });
    fields.collect()
}

fn on_one_processor(work: impl FnOnce() + Send) {
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut only = CpuSet::new();
            only.set(sched_getcpu().unwrap()).unwrap();
            sched_setaffinity(Pid::from_raw(0), &only).unwrap();
            work();
        });
    });
}

fn outfall_is_like_nftables(seeds: Range<u64>) {
    let mut findings = Findings::default();
    for seed in seeds {
        let outfall = Testbed::new(&Network::new(seed), Nat::Outfall);
        findings.compare(seed, outfall, DIFFERENCES);
    }
    findings.assert_alike();
    let listed: BTreeSet<_> = DIFFERENCES
        .iter()
        .map(|difference| difference.name)
        .collect();
    assert_eq!(findings.met, listed, "a listed difference was never met");
}

#[test]
fn the_ends_see_the_same_behind_outfall_as_behind_nftables() {
    outfall_is_like_nftables(0..12);
}

#[test]
#[ignore = "a long run"]
fn full_the_ends_see_the_same_in_every_pairing_of_next_hops() {
    outfall_is_like_nftables(12..72);
}

/// The control: a second nftables in Outfall's place, with a rule that gives it a fault.
#[test]
fn the_comparison_finds_each_fault_that_is_planted_and_no_other() {
    let with_rule = |seed, rule: &str| {
        let testbed = Testbed::new(&Network::new(seed), Nat::Nftables);
        testbed.site.proxy.nft(&format!(
            "table inet fault {{ chain departures {{
                type filter hook postrouting priority 200
                {rule}
            }}; }}"
        ));
        let mut findings = Findings::default();
        findings.compare(seed, testbed, &[]);
        findings
    };
    for (seed, rule, symptom) in [
        (0, "ip ecn ce ip ecn set ect0", "traffic class of"),
        (1, "ip6 hoplimit 254 ip6 hoplimit set 255", "TTL of"),
        (0, "icmp type parameter-problem drop", "[] for [\"ICMP"),
    ] {
        let kinds = with_rule(seed, rule).mismatches.into_keys();
        let kinds: Vec<_> = kinds.collect();
        let only_that = kinds.iter().all(|kind| kind.starts_with(symptom));
        assert!(!kinds.is_empty() && only_that, "{rule}: {kinds:#?}");
    }
}

#[test]
#[ignore = "a control"]
fn full_nftables_is_like_itself_on_every_network() {
    let mut findings = Findings::default();
    for seed in 0..72 {
        findings.compare(seed, Testbed::new(&Network::new(seed), Nat::Nftables), &[]);
    }
    findings.assert_alike();
}

#[test]
fn the_manual_lists_each_deliberate_difference() {
    let manual = include_str!("../../../../docs/reference/nftables.md");
    let section = manual
        .split("\n## ")
        .find(|section| section.starts_with("Packets"));
    let rows = section.expect("a section on packets").lines();
    let names = rows.filter_map(|row| row.strip_prefix("| ")?.split(" | ").next());
    let listed: Vec<_> = DIFFERENCES
        .iter()
        .map(|difference| difference.name)
        .collect();
    assert_eq!(names.skip(1).collect::<Vec<_>>(), listed);
}
