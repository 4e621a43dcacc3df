//! How our rules get ahead of `lookup local`, although that has priority 0.
//!
//! Among rules of one priority a new one goes last, and a deletion takes the first that matches.
//! So a rule moves behind ours when it is added again and then deleted, and is never absent.

use netlink_packet_route::{AddressFamily, rule::RuleMessage};

use super::{Ours, compose, is_local, read};

pub enum Step {
    Add(RuleMessage),
    Delete(RuleMessage),
}

/// From the `present` rules of priority 0, also those that an interrupted change has left.
pub fn steps(family: AddressFamily, mut present: Vec<RuleMessage>, wanted: &[Ours]) -> Vec<Step> {
    let (missing, stale) = compare(&Vec::from_iter(present.iter().filter_map(read)), wanted);
    let missing = missing.into_iter().map(|rule| compose(family, rule));
    let stale = stale.into_iter().rev().map(|rule| compose(family, rule));
    present.extend(missing.clone());
    let mut steps: Vec<Step> = missing.map(Step::Add).collect();
    steps.extend(overtake_local(&present));
    steps.extend(stale.map(Step::Delete));
    steps
}

/// The rules to add, and those to delete. One that stands before the return rule does not count.
fn compare(present: &[Ours], wanted: &[Ours]) -> (Vec<Ours>, Vec<Ours>) {
    let start = present.iter().position(|rule| *rule == Ours::Return);
    let (misplaced, placed) = present.split_at(start.unwrap_or(present.len()));
    let missing = wanted.iter().filter(|rule| !placed.contains(rule));
    let unwanted = placed.iter().filter(|rule| !wanted.contains(rule));
    let stale = misplaced.iter().chain(unwanted);
    (missing.copied().collect(), stale.copied().collect())
}

/// Moves `lookup local` behind our last rule, and with it others' rules that stood behind it.
fn overtake_local(present: &[RuleMessage]) -> Vec<Step> {
    let last = present.iter().rposition(|rule| read(rule).is_some());
    let (before, after) = present.split_at(last.unwrap_or(0));
    let moving = before.iter().skip_while(|rule| !is_local(rule));
    let moving: Vec<&RuleMessage> = moving.filter(|rule| read(rule).is_none()).collect();
    let mut steps = Vec::new();
    for (position, rule) in moving.iter().enumerate() {
        if !after.contains(rule) && !moving[..position].contains(rule) {
            steps.push(Step::Add((*rule).clone()));
        }
    }
    // `lookup local` goes last, so that no rule is ever ahead of it that was not before.
    let (locals, others): (Vec<_>, Vec<_>) = moving.into_iter().partition(|rule| is_local(rule));
    steps.extend(others.into_iter().chain(locals).cloned().map(Step::Delete));
    steps
}

#[cfg(test)]
mod tests {
    use netlink_packet_route::rule::RuleAttribute;

    use super::*;
    use crate::{datapath::local_clients::runs::Run, model::Protocol};

    fn foreign(table: u8) -> RuleMessage {
        let mut rule = RuleMessage::default();
        rule.header.table = table;
        rule.attributes.push(RuleAttribute::Table(table.into()));
        rule
    }

    fn some_rules(random: &mut fastrand::Rng) -> Vec<Ours> {
        let to_pair = |port| {
            Ours::ToPair(Run {
                protocol: Protocol::Tcp,
                first: port,
                last: port,
            })
        };
        let runs = (1..4).filter(|_| random.bool()).map(to_pair);
        [Ours::Return].into_iter().chain(runs).collect()
    }

    /// Takes up to `limit` steps as the kernel would. Others' rules must stay in force, in order.
    fn change(rules: &mut Vec<RuleMessage>, wanted: &[Ours], limit: usize, others: &[RuleMessage]) {
        let steps = steps(AddressFamily::Inet, rules.clone(), wanted);
        for step in steps.into_iter().take(limit) {
            match step {
                Step::Add(rule) => rules.push(rule),
                Step::Delete(rule) => {
                    rules.remove(rules.iter().position(|other| *other == rule).unwrap());
                }
            }
            let first = |rule| rules.iter().position(|other| other == rule).unwrap();
            assert!(others.iter().map(first).is_sorted(), "{rules:?}");
        }
    }

    #[test]
    fn changes_that_are_cut_short_keep_others_rules_in_order_and_are_finished_later() {
        let original = [1, libc::RT_TABLE_LOCAL, 2].map(foreign);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let mut rules = original.to_vec();
            for _ in 0..3 {
                let wanted = some_rules(&mut random);
                change(&mut rules, &wanted, random.usize(..10), &original);
            }
            let wanted = some_rules(&mut random);
            change(&mut rules, &wanted, usize::MAX, &original);
            let ahead = rules.iter().take_while(|rule| !is_local(rule));
            let ahead: Vec<Ours> = ahead.filter_map(read).collect();
            assert_eq!((ahead[0], ahead.len()), (Ours::Return, wanted.len()));
            assert!(wanted.iter().all(|rule| ahead.contains(rule)));

            change(&mut rules, &[], usize::MAX, &original);
            assert_eq!(rules, original);
        }
    }
}
