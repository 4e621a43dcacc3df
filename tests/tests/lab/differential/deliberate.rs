//! Where Outfall differs from nftables on purpose. docs/reference/nftables.md gives the reasons.

use outfall_tests::raw::{ACK, RST};

use super::{
    network::Network,
    observation::Observation,
    traffic::{Content, Oddity, Step},
};
use crate::networks::site::{Family, SIDES, Side};

/// As a field's expected value, it matches any value or none.
pub const ANY: &str = "any";
/// An expectation that has this field says nothing of the fields that it lacks.
pub const PARTIAL: &str = "partial";

/// What a difference may depend on.
pub struct Case<'a> {
    pub network: &'a Network,
    pub step: &'a Step,
}

pub struct Difference {
    /// The first cell of its row in the manual.
    pub name: &'static str,
    /// Turns what the ends see behind nftables into what they must see behind Outfall.
    pub apply: fn(&Case, &mut Vec<Observation>),
}

pub const DIFFERENCES: &[Difference] = &[
    Difference {
        name: "MSS of a SYN",
        apply: mss_is_clamped,
    },
    Difference {
        name: "ACK without a flow",
        apply: no_flow_is_picked_up,
    },
    Difference {
        name: "Segment outside the window",
        apply: the_ends_check_the_window,
    },
    Difference {
        name: "Bad checksum",
        apply: the_ends_check_checksums,
    },
    Difference {
        name: "IP options",
        apply: options_are_removed,
    },
    Difference {
        name: "Fragments",
        apply: fragments_get_a_new_id,
    },
    Difference {
        name: "IPv6 fragment that is too long",
        apply: ipv6_fragments_are_cut,
    },
    Difference {
        name: "MTU in an IPv6 too-big error",
        apply: the_route_mtu_is_reported,
    },
    Difference {
        name: "ICMP parameter problem",
        apply: parameter_problems_are_dropped,
    },
    Difference {
        name: "Headers of errors and resets",
        apply: errors_are_written_anew,
    },
];

impl Case<'_> {
    fn receiver(&self) -> Side {
        self.step.from.other()
    }

    /// The step's packet arrives, by the route and within its MTU, and has these fields.
    fn forwarded(&self, fields: &[(&'static str, &str)]) -> Vec<Observation> {
        let mut observation = partial(self.receiver(), fields);
        observation.insert("TTL", (self.step.ttl - 1).to_string());
        observation.insert("traffic class", self.step.traffic_class.to_string());
        match &self.step.content {
            Content::Tcp(segment, _) => observation.extend([
                ("protocol", "TCP".into()),
                ("flags", segment.flags.to_string()),
                ("seq", segment.seq.to_string()),
                ("ack", segment.ack.to_string()),
            ]),
            Content::Udp(length) => observation.extend([
                ("protocol", "UDP".into()),
                ("length", (length + 8).to_string()),
            ]),
            Content::Error { .. } => unreachable!("no error is passed on unchanged"),
        }
        vec![observation]
    }

    fn is_error(&self) -> bool {
        matches!(self.step.content, Content::Error { .. })
    }
}

fn partial(receiver: Side, fields: &[(&'static str, &str)]) -> Observation {
    let receiver = format!("{receiver:?}");
    let usual = [
        (PARTIAL, ANY),
        ("receiver", &receiver),
        ("by the route", "true"),
        ("within the MTU", "true"),
        ("checksum", "good"),
    ];
    let fields = usual.iter().chain(fields);
    fields
        .map(|(name, value)| (*name, (*value).to_owned()))
        .collect()
}

fn has(observation: &Observation, field: &str, value: &str) -> bool {
    observation.get(field).is_some_and(|text| text == value)
}

fn leave_open(observation: &mut Observation, fields: &[&'static str]) {
    observation.extend(fields.iter().map(|field| (*field, ANY.into())));
}

fn mss_is_clamped(case: &Case, observations: &mut Vec<Observation>) {
    let [to_client, to_target] = SIDES.map(|side| case.network.mtu_to(side));
    let most = to_client.min(to_target) - case.network.family.choose(40, 60);
    for mss in observations
        .iter_mut()
        .filter_map(|observation| observation.get_mut("MSS"))
    {
        *mss = most.min(mss.parse().unwrap()).to_string();
    }
}

fn no_flow_is_picked_up(case: &Case, observations: &mut Vec<Observation>) {
    if let (Oddity::Stray, Content::Tcp(segment, _)) = (&case.step.oddity, &case.step.content)
        && segment.flags == ACK
    {
        let (flags, seq) = (RST.to_string(), segment.ack.to_string());
        let reset = [("protocol", "TCP"), ("flags", &flags), ("seq", &seq)];
        *observations = vec![partial(Side::Client, &reset)];
    }
}

fn the_ends_check_the_window(case: &Case, observations: &mut Vec<Observation>) {
    if case.step.oddity == Oddity::OutOfWindow {
        *observations = case.forwarded(&[]);
    }
}

fn the_ends_check_checksums(case: &Case, observations: &mut Vec<Observation>) {
    match case.step.oddity {
        Oddity::BadChecksum if !case.is_error() => {
            *observations = case.forwarded(&[("checksum", "bad")])
        }
        Oddity::BadHeaderChecksum => *observations = case.forwarded(&[("header checksum", "bad")]),
        _ => {}
    }
}

fn options_are_removed(case: &Case, observations: &mut Vec<Observation>) {
    if case.step.oddity == Oddity::IpOptions {
        for observation in observations {
            observation.insert("IP options", "[]".into());
            leave_open(observation, &["id"]);
        }
    }
}

fn fragments_get_a_new_id(case: &Case, observations: &mut Vec<Observation>) {
    for observation in observations
        .iter_mut()
        .filter(|packet| !has(packet, "protocol", "ICMP"))
    {
        if matches!(case.step.oddity, Oddity::Fragments(..)) {
            leave_open(observation, &["id", "fragmented"]);
        } else if has(observation, "fragmented", "true") {
            leave_open(observation, &["id"]);
        }
    }
}

fn ipv6_fragments_are_cut(case: &Case, observations: &mut Vec<Observation>) {
    let refused = observations
        .iter()
        .any(|observation| has(observation, "error", "2/0"));
    if refused && matches!(case.step.oddity, Oddity::Fragments(..)) {
        *observations = case.forwarded(&[]);
    }
}

fn the_route_mtu_is_reported(case: &Case, observations: &mut Vec<Observation>) {
    if case.network.family == Family::V6 && case.step.oddity == Oddity::TooLong {
        for observation in observations {
            observation.insert("detail", case.network.mtu_to(case.receiver()).to_string());
        }
    }
}

fn parameter_problems_are_dropped(case: &Case, observations: &mut Vec<Observation>) {
    let problem = case.network.family.choose("12/0", "4/0");
    observations.retain(|observation| !has(observation, "error", problem));
}

fn errors_are_written_anew(case: &Case, observations: &mut Vec<Observation>) {
    match case.step.oddity {
        // The proxy's own stack answers, with or without Outfall.
        Oddity::OtherPort => {}
        Oddity::Stray => {
            for observation in observations {
                leave_open(observation, &["traffic class", "flow label"]);
            }
        }
        _ => {
            for observation in observations
                .iter_mut()
                .filter(|packet| has(packet, "protocol", "ICMP"))
            {
                let fields = ["TTL", "DF", "traffic class", "flow label", "quoted bytes"];
                leave_open(observation, &fields);
            }
        }
    }
}
