//! Three times the traffic that there is room for, from several Services to one target. Each
//! request carries a tag, and the target echoes it late.

mod client;
mod target;

use std::{collections::BTreeMap, ops::Range};

use client::Client;
use target::Target;

use super::*;

const SEED: u64 = 13;
const SERVICES: [&str; 4] = ["quiet", "first", "second", "third"];
const QUIET: u16 = 0;
const LENGTH: Duration = Duration::from_secs(7);
/// For each protocol. A table has room for both.
const PORTS: usize = 256;
const UDP_TIMEOUT: Duration = Duration::from_secs(3);
/// How long the target holds a reply, in milliseconds.
const IN_TIME: Range<u64> = 0..1000;
const AFTER_EXPIRY: Range<u64> = 5000..5500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Protocol {
    Tcp,
    Udp,
}

/// How a connection ends once its reply has come.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    ClientCloses,
    ClientResets,
    TargetCloses,
}

/// One request. Its place in the schedule is its tag.
#[derive(Clone, Copy, Debug)]
struct Call {
    begins: Duration,
    service: u16,
    protocol: Protocol,
    reply_after: Duration,
    ending: Ending,
}

/// Were all calls admitted, those of each protocol would hold three times [`PORTS`] at once.
fn schedule(protocols: &[Protocol], delays: Range<u64>) -> Vec<Call> {
    let mut random = fastrand::Rng::with_seed(SEED);
    let mut calls = Vec::new();
    for &protocol in protocols {
        let mean_delay = Duration::from_millis(IN_TIME.end / 2);
        let life = match protocol {
            Protocol::Tcp => mean_delay,
            Protocol::Udp => mean_delay + UDP_TIMEOUT,
        };
        let busy = (3.0 * PORTS as f64 * LENGTH.div_duration_f64(life)) as usize;
        let quiet = 2 * LENGTH.as_secs() as usize;
        for number in 0..quiet + busy {
            let (service, moment) = match number < quiet {
                true => (QUIET, (number + 1) as f64 / quiet as f64),
                false => (random.u16(1..SERVICES.len() as u16), random.f64()),
            };
            let endings = [
                Ending::ClientCloses,
                Ending::ClientResets,
                Ending::TargetCloses,
            ];
            calls.push(Call {
                begins: LENGTH.mul_f64(moment),
                service,
                protocol,
                reply_after: Duration::from_millis(random.u64(delays.clone())),
                ending: random.choice(endings).unwrap(),
            });
        }
    }
    calls.sort_by_key(|call| call.begins);
    calls
}

/// How many calls had each outcome, by whether their Service is the quiet one and by protocol.
#[derive(Debug)]
struct Outcomes(BTreeMap<(bool, Protocol, Outcome), usize>);

impl Outcomes {
    fn count(&self, wanted: impl Fn(bool, Protocol, Outcome) -> bool) -> usize {
        let entries = self.0.iter();
        let chosen =
            entries.filter(|((quiet, protocol, outcome), _)| wanted(*quiet, *protocol, *outcome));
        chosen.map(|(_, count)| count).sum()
    }

    fn with(&self, wanted: Outcome) -> usize {
        self.count(|_, _, outcome| outcome == wanted)
    }
}

fn start(lab: &Lab, shortages: &[Shortage]) -> Proxy {
    let config = sharing_a_target(lab, &SERVICES).set("timeouts.udp", format!("{UDP_TIMEOUT:?}"));
    lab.start_proxy(shortages.iter().fold(config, |config, shortage| {
        let room = match shortage {
            Shortage::Slots => 2 * PORTS,
            Shortage::Ports => PORTS,
        };
        shortage.limit(config, room)
    }))
}

/// One thread plays the clients and the target.
fn play(lab: &Lab, proxy: &Proxy, calls: &[Call]) -> Outcomes {
    const STEP: Duration = Duration::from_millis(10);
    /// Enough for a SYN that a target in TIME_WAIT rejected to be sent twice more.
    const GRACE: Duration = Duration::from_secs(4);
    let mut target = Target::new(&lab.target, calls);
    let last_reply = calls
        .iter()
        .map(|call| call.begins + call.reply_after)
        .max();
    let end = last_reply.unwrap() + GRACE;
    let clients = lab.client.run(|| {
        let (start, mut clients) = (Instant::now(), Vec::<Client>::new());
        while start.elapsed() < end {
            let due = calls.partition_point(|call| call.begins <= start.elapsed());
            for (number, call) in calls[..due].iter().enumerate().skip(clients.len()) {
                let front = proxy.at(LISTEN_PORT + call.service);
                clients.push(Client::begin(lab.client.address(), front, number, call));
                target.receive();
            }
            target.step();
            clients.iter_mut().for_each(Client::step);
            if due == calls.len() && target.is_idle() && clients.iter().all(Client::is_done) {
                break;
            }
            thread::sleep(STEP);
        }
        clients
    });
    let mut outcomes = BTreeMap::new();
    for (call, client) in calls.iter().zip(clients) {
        let key = (call.service == QUIET, call.protocol, client.outcome());
        *outcomes.entry(key).or_default() += 1;
    }
    Outcomes(outcomes)
}

fn overload(shortages: &[Shortage]) {
    let lab = Lab::new();
    let proxy = start(&lab, shortages);
    let calls = schedule(&[Protocol::Tcp, Protocol::Udp], IN_TIME);

    let outcomes = play(&lab, &proxy, &calls);

    assert_eq!(outcomes.with(Outcome::Misdelivered), 0, "{outcomes:?}");
    let quiet_lost = outcomes.count(|quiet, _, outcome| quiet && outcome != Outcome::Served);
    assert_eq!(quiet_lost, 0, "{outcomes:?}");
    let refused = outcomes.with(Outcome::Refused);
    assert_eq!(
        outcomes.with(Outcome::Served) + refused,
        calls.len(),
        "{outcomes:?}"
    );
    let counted: usize = shortages
        .iter()
        .map(|shortage| shortage.refusals(&proxy))
        .sum();
    assert_eq!(counted, refused);
    for protocol in [Protocol::Tcp, Protocol::Udp] {
        let [served, refused] = [Outcome::Served, Outcome::Refused]
            .map(|wanted| outcomes.count(|_, own, outcome| (own, outcome) == (protocol, wanted)));
        assert!(served > PORTS, "no room was used twice: {outcomes:?}");
        assert!(refused > PORTS, "there was no overload: {outcomes:?}");
    }
}

#[test]
fn at_three_times_the_ports_no_reply_goes_astray_and_a_quiet_service_loses_nothing() {
    overload(&[Shortage::Ports]);
}

#[test]
fn at_three_times_the_table_no_reply_goes_astray_and_a_quiet_service_loses_nothing() {
    overload(&[Shortage::Slots]);
}

#[test]
fn at_three_times_both_no_reply_goes_astray_and_a_quiet_service_loses_nothing() {
    overload(&[Shortage::Ports, Shortage::Slots]);
}

/// The control: no NAT can tell such a reply from one to the port's next holder.
#[test]
fn replies_that_come_after_their_flows_have_expired_are_seen_to_go_astray() {
    let lab = Lab::new();
    let proxy = start(&lab, &[Shortage::Ports]);

    let outcomes = play(&lab, &proxy, &schedule(&[Protocol::Udp], AFTER_EXPIRY));

    assert!(outcomes.with(Outcome::Misdelivered) > 0, "{outcomes:?}");
}
