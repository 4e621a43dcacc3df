use std::net::Ipv6Addr;

use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use serde_json::{Value, json};

use super::*;
use crate::{
    floating::election::{MoveRequest, Priority, State},
    model::floating::{Floating, MoveReason},
};

const OLD: &str = "0123456789abcdef0123456789abcdef";
const NEW: &str = "fedcba9876543210fedcba9876543210";

fn address(host: u16) -> IpAddr {
    Ipv6Addr::new(
        0x2001,
        0xdb8,
        0xffff,
        0xffff,
        0xffff,
        0xffff,
        0xffff,
        0xff00 + host,
    )
    .into()
}

fn keys(lines: &[&str]) -> Keys {
    Keys::from_lines(&lines.join("\n")).unwrap()
}

/// Every field is as long as it can be.
fn advert() -> Advert {
    let (member, epoch) = (Some(address(9)), u64::MAX);
    Advert {
        state: State::Yielding,
        priority: Priority::Reluctant,
        interval_millis: u32::MAX,
        share: u16::MAX,
        epoch,
        flows_epoch: epoch,
        owner: member,
        request: Some(MoveRequest { epoch, to: member }),
        claim: epoch,
        standby: member,
        candidate: member,
        hand_over: Some(MoveReason::Failover),
        shares_in_use: (0..Floating::PORT_SHARES)
            .map(|share| (share, address(9)))
            .collect(),
        ..Advert::default()
    }
}

struct Member {
    heartbeats: Heartbeats,
    keys: Keys,
}

impl Member {
    fn new(host: u16, session: u64) -> Self {
        Self {
            heartbeats: Heartbeats::new(address(host), session),
            keys: keys(&[OLD]),
        }
    }

    fn seal(&mut self, to: &Self, challenge: Option<Stamp>) -> Vec<u8> {
        (self.heartbeats).seal(&self.keys, to.heartbeats.me, &advert(), challenge)
    }

    fn open(&mut self, from: &Self, datagram: &[u8]) -> Result<Advert, Unheard> {
        self.heartbeats
            .open(&self.keys, from.heartbeats.me, datagram)
    }

    fn hear(&mut self, from: &mut Self) -> Result<Advert, Unheard> {
        let datagram = from.seal(self, None);
        self.open(from, &datagram)
    }

    /// The next heartbeat, changed and then correctly signed.
    fn forge(&mut self, to: &Self, change: impl FnOnce(&mut Value)) -> Vec<u8> {
        let mut value = serde_json::from_slice(&self.seal(to, None)[TAG_BYTES..]).unwrap();
        change(&mut value);
        self.sign(value.to_string().as_bytes())
    }

    fn sign(&self, json: &[u8]) -> Vec<u8> {
        [&self.keys.sign(json)[..], json].concat()
    }
}

/// The first heartbeat of a new process is challenged, and is not counted as a rejection.
fn meet(new: &mut Member, other: &mut Member) {
    let unheard = other.hear(new).unwrap_err();
    assert_eq!(unheard.rejection, None);
    let answer = other.seal(new, unheard.challenge);
    assert_eq!(new.open(other, &answer), Ok(advert()));
    assert_eq!(other.hear(new), Ok(advert()));
}

fn pair() -> (Member, Member) {
    let (mut sender, mut receiver) = (Member::new(1, u64::MAX), Member::new(2, u64::MAX - 1));
    meet(&mut sender, &mut receiver);
    (sender, receiver)
}

fn rejected(rejection: Rejection) -> Result<Advert, Unheard> {
    Err(rejection.into())
}

#[test]
fn the_longest_heartbeat_needs_no_fragments_on_any_ipv6_link() {
    let (mut sender, receiver) = pair();
    let length = sender.seal(&receiver, None).len() + 2 * u64::MAX.to_string().len();
    assert!(length <= 1280 - 48, "{length}");
}

#[test]
fn the_text_of_version_1_is_heard() {
    let (sender, mut receiver) = pair();
    let text = json!({
        "version": 1, "oldest": 1, "from": address(1), "to": address(2),
        "stamp": {"session": u64::MAX, "counter": 9}, "echo": null,
        "advert": {"state": "owner", "priority": "willing", "flowsEpoch": 5, "handOver": "drain"},
    });
    let expected = Advert {
        state: State::Owner,
        priority: Priority::Willing,
        flows_epoch: 5,
        hand_over: Some(MoveReason::Drain),
        ..Advert::default()
    };
    assert_eq!(
        receiver.open(&sender, &sender.sign(text.to_string().as_bytes())),
        Ok(expected)
    );
}

#[test]
fn a_wrong_key_is_refused_and_gets_no_answer() {
    let (mut sender, mut receiver) = pair();
    sender.keys = keys(&[NEW]);
    assert_eq!(receiver.hear(&mut sender), rejected(Rejection::Key));
}

#[test]
fn members_hear_each_other_at_each_step_of_a_rotation() {
    let (mut sender, mut receiver) = pair();
    for step in [&[OLD, NEW][..], &[NEW, OLD], &[NEW]] {
        for _ in 0..2 {
            sender.keys = keys(step);
            assert_eq!(receiver.hear(&mut sender), Ok(advert()));
            assert_eq!(sender.hear(&mut receiver), Ok(advert()));
            std::mem::swap(&mut sender, &mut receiver);
        }
    }
    sender.keys = keys(&[OLD]);
    assert_eq!(receiver.hear(&mut sender), rejected(Rejection::Key));
}

#[test]
fn a_heartbeat_counts_only_from_its_sender_to_its_receiver() {
    let ((mut sender, mut receiver), mut third) = (pair(), Member::new(3, 3));
    meet(&mut third, &mut sender);
    let datagram = sender.seal(&receiver, None);
    assert_eq!(
        receiver.open(&third, &datagram),
        rejected(Rejection::Replay)
    );
    assert_eq!(third.open(&sender, &datagram), rejected(Rejection::Replay));
    assert_eq!(
        sender.open(&receiver, &datagram),
        rejected(Rejection::Replay)
    );
    assert_eq!(receiver.open(&sender, &datagram), Ok(advert()));
}

#[test]
fn a_heartbeat_that_is_repeated_or_overtaken_is_refused() {
    let (mut sender, mut receiver) = pair();
    let [first, second] = [(); 2].map(|()| sender.seal(&receiver, None));
    assert_eq!(receiver.open(&sender, &second), Ok(advert()));
    for datagram in [first, second] {
        assert_eq!(
            receiver.open(&sender, &datagram),
            rejected(Rejection::Replay)
        );
    }
}

#[test]
fn a_former_process_of_the_sender_is_not_heard_and_does_not_displace_the_next() {
    let (mut sender, mut receiver) = pair();
    assert_eq!(sender.hear(&mut receiver), Ok(advert()));
    let held_back = sender.seal(&receiver, None);
    let mut sender = Member::new(1, 7);
    meet(&mut sender, &mut receiver);
    let unheard = receiver.open(&sender, &held_back).unwrap_err();
    assert_eq!(unheard.rejection, Some(Rejection::Replay));

    // The answer to the replay is an ordinary heartbeat to the live process.
    let answer = receiver.seal(&sender, unheard.challenge);
    assert_eq!(sender.open(&receiver, &answer), Ok(advert()));
    assert_eq!(receiver.hear(&mut sender), Ok(advert()));
}

#[test]
fn what_was_sent_to_a_former_process_of_the_receiver_is_not_heard() {
    let (mut sender, receiver) = pair();
    let held_back = sender.seal(&receiver, None);
    let mut receiver = Member::new(2, 7);
    assert!(receiver.open(&sender, &held_back).is_err());
    meet(&mut receiver, &mut sender);
    assert_eq!(
        receiver.open(&sender, &held_back),
        rejected(Rejection::Replay)
    );
}

#[test]
fn a_later_version_with_more_fields_is_heard() {
    let (mut sender, mut receiver) = pair();
    let datagram = sender.forge(&receiver, |value| {
        (value["version"], value["zone"]) = (json!(2), json!({"names": ["a", 1.5]}));
        (value["advert"]["load"], value["stamp"]["time"]) = (json!(-1), json!(null));
    });
    assert_eq!(receiver.open(&sender, &datagram), Ok(advert()));
}

#[test]
fn an_incompatible_version_is_refused_as_such_whatever_else_it_holds() {
    let (sender, mut receiver) = pair();
    for text in [
        r#"{"version":3,"oldest":2,"advert":7}"#,
        r#"{"version":0,"oldest":0}"#,
    ] {
        let datagram = sender.sign(text.as_bytes());
        assert_eq!(
            receiver.open(&sender, &datagram),
            rejected(Rejection::Version)
        );
    }
}

#[test]
fn a_heartbeat_that_is_cut_short_or_too_long_is_refused() {
    let (mut sender, mut receiver) = pair();
    let datagram = sender.seal(&receiver, None);
    for length in 0..datagram.len() {
        let expected = if length < TAG_BYTES {
            Rejection::Malformed
        } else {
            Rejection::Key
        };
        assert_eq!(
            receiver.open(&sender, &datagram[..length]),
            rejected(expected)
        );
    }
    for (length, expected) in [
        (MAX_BYTES + 1, rejected(Rejection::Malformed)),
        (MAX_BYTES, Ok(advert())),
    ] {
        let mut json = datagram[TAG_BYTES..].to_vec();
        json.resize(length - TAG_BYTES, b' ');
        assert_eq!(receiver.open(&sender, &sender.sign(&json)), expected);
    }
}

/// The JSON pointer of each value, at any depth.
fn pointers(value: &Value, path: &str) -> Vec<String> {
    let fields = value.as_object().into_iter().flatten();
    let below = fields.flat_map(|(key, value)| pointers(value, &format!("{path}/{key}")));
    below.chain([path.to_owned()]).collect()
}

fn any_value() -> impl Strategy<Value = Value> {
    prop_oneof![
        any::<u64>().prop_map(Value::from),
        (-2..4).prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        any::<Option<bool>>().prop_map(Value::from),
        any::<IpAddr>().prop_map(|address| json!(address)),
        prop::sample::select(vec![
            json!("owner"),
            json!(""),
            json!([]),
            json!({}),
            json!([1, 1])
        ]),
    ]
}

/// One that is heard is heard only once, and one that is refused changes nothing.
fn check_signed(sender: &Member, receiver: &mut Member, datagram: &[u8]) {
    let before = receiver.heartbeats.heard.clone();
    match receiver.open(sender, datagram) {
        Ok(_) => assert_eq!(receiver.open(sender, datagram), rejected(Rejection::Replay)),
        Err(unheard) => {
            assert_ne!(unheard.rejection, Some(Rejection::Key));
            assert_eq!(receiver.heartbeats.heard, before);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn random_bytes_are_refused_with_or_without_a_signature(bytes in vec(any::<u8>(), 0..200)) {
        let (mut sender, mut receiver) = pair();
        let expected = if bytes.len() < TAG_BYTES { Rejection::Malformed } else { Rejection::Key };
        prop_assert_eq!(receiver.open(&sender, &bytes), rejected(expected));
        prop_assert_eq!(receiver.open(&sender, &sender.sign(&bytes)), rejected(Rejection::Malformed));
        prop_assert_eq!(receiver.hear(&mut sender), Ok(advert()));
    }

    #[test]
    fn the_signature_covers_every_bit(at: Index, bit in 0..8) {
        let (mut sender, mut receiver) = pair();
        let mut datagram = sender.seal(&receiver, None);
        *at.get_mut(&mut datagram) ^= 1_u8 << bit;
        prop_assert_eq!(receiver.open(&sender, &datagram), rejected(Rejection::Key));
    }

    #[test]
    fn signed_json_with_odd_values_is_heard_once_or_changes_nothing(
        changes in vec((any::<Index>(), any_value()), 1..3),
    ) {
        let (mut sender, mut receiver) = pair();
        let datagram = sender.forge(&receiver, |value| {
            for (at, new) in changes {
                let pointer = at.get(&pointers(value, "")).clone();
                *value.pointer_mut(&pointer).unwrap() = new;
            }
        });
        check_signed(&sender, &mut receiver, &datagram);
    }

    #[test]
    fn signed_json_with_damaged_text_is_heard_once_or_changes_nothing(
        damage in vec((any::<Index>(), 0..4usize, any::<Index>()), 1..3),
    ) {
        let (mut sender, mut receiver) = pair();
        let mut json = sender.seal(&receiver, None).split_off(TAG_BYTES);
        for (at, cut, mark) in damage {
            let at = at.index(json.len());
            json.splice(at..json.len().min(at + cut), [*mark.get(b" \"\\{}[]:,-.e09\0\xff")]);
        }
        check_signed(&sender, &mut receiver, &sender.sign(&json));
    }
}
