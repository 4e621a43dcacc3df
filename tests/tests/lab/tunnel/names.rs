//! Entries for names. Each scenario judges the first connection after a lookup.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, TcpStream},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use outfall_tests::dns::{self, Mode, NameServer};

use super::*;

const API: &str = "api.partner.example";
const SILENCE: Duration = Duration::from_millis(500);

/// A rig with a DNS server on the Pod's node, whose answers have a TTL of zero.
struct Names {
    rig: Rig,
    dns: NameServer,
    server: SocketAddr,
    host: Host,
    listener: Listener,
}

impl Names {
    fn selecting(names: &[&str]) -> Self {
        Self::with_server_at(Host::address, names)
    }

    fn with_server_at(address: fn(&Host) -> IpAddr, names: &[&str]) -> Self {
        let rig = Rig::started(1);
        let host = rig.node().add_host_behind();
        let mut lab = Self {
            dns: NameServer::start_at(&host, address(&host), Duration::ZERO),
            server: (address(&host), 53).into(),
            listener: rig.target().listen(443),
            host,
            rig,
        };
        lab.select(names);
        lab
    }

    fn plan(&self, names: &[&str]) -> Plan {
        let entries = Vec::from_iter(names.iter().map(|name| entry(name, Rig::NUMBER)));
        let mut plan = self.rig.plan().pod(Rig::UID, &self.rig.pod, entries);
        plan.dns_servers.push(self.server.ip());
        plan
    }

    fn select(&mut self, names: &[&str]) {
        self.rig.agent.apply(&self.plan(names));
    }

    /// Gives the target another address of each family, and the name just these.
    fn publish(&self, name: &str, last_byte: u8) -> Vec<IpAddr> {
        let addresses = self.rig.target().link().add_addresses(last_byte);
        self.dns.set(name, &addresses);
        addresses
    }

    #[track_caller]
    fn look_up(&self, name: &str, is_ipv4: bool) -> Vec<IpAddr> {
        ask(&self.rig.pod, self.server, name, is_ipv4, PATIENCE).expect("get an answer")
    }

    #[track_caller]
    fn is_captured(&self, address: IpAddr) -> bool {
        let _near = self.rig.pod.connect((address, 443).into());
        let seen = self.listener.accept().1.ip().to_canonical();
        self.rig.group.addresses.contains(&seen)
    }

    /// Looks it up and connects at once, in each family.
    #[track_caller]
    fn captures(&self, name: &str) -> [bool; 2] {
        [true, false].map(|is_ipv4| self.is_captured(self.look_up(name, is_ipv4)[0]))
    }
}

fn ask(
    pod: &Netns,
    server: SocketAddr,
    name: &str,
    is_ipv4: bool,
    patience: Duration,
) -> io::Result<Vec<IpAddr>> {
    let (socket, mut reply) = (pod.udp(server), vec![0; 1 << 16]);
    socket.set_read_timeout(Some(stretched(patience)))?;
    socket.send(&dns::query(name, is_ipv4))?;
    let length = socket.recv(&mut reply)?;
    Ok(dns::addresses_in(&reply[..length]))
}

fn ask_over(mut stream: &TcpStream, name: &str) -> io::Result<Vec<IpAddr>> {
    let (query, mut length) = (dns::query(name, true), [0; 2]);
    stream.write_all(&[&(query.len() as u16).to_be_bytes(), &query[..]].concat())?;
    stream.read_exact(&mut length)?;
    let mut reply = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut reply)?;
    Ok(dns::addresses_in(&reply))
}

/// They fill three packets, and `last` is in the third.
fn many_ending_in(last: IpAddr) -> Vec<IpAddr> {
    let unused = (1..240).map(|host| Ipv4Addr::new(198, 19, 255, host).into());
    unused.chain([last]).collect()
}

#[test]
fn exact_names_and_wildcards_are_captured_and_their_neighbours_are_not() {
    let lab = Names::selecting(&[API, "*.wild.example"]);
    let names = [
        (API, true),
        ("API.Partner.Example", true),
        ("www.partner.example", false),
        ("a.wild.example", true),
        ("a.b.wild.example", true),
        ("wild.example", false),
        ("notwild.example", false),
    ];
    for (last_byte, (name, is_captured)) in (100..).zip(names) {
        let addresses = lab.publish(name, last_byte);
        assert!(!lab.is_captured(addresses[0]), "{name} before its lookup");
        assert_eq!(lab.captures(name), [is_captured; 2], "{name}");
    }
}

#[test]
fn any_name_on_a_chain_of_aliases_captures_its_end() {
    let lab = Names::with_server_at(Host::address6, &[API]);
    lab.dns.alias("shop.example", API);
    lab.dns.alias(API, "partner.cdn.example");
    lab.dns.alias("partner.cdn.example", "edge.cdn.example");
    for (last_byte, (question, is_captured)) in (100..).zip([
        (API, true),
        ("shop.example", true),
        ("partner.cdn.example", false),
    ]) {
        lab.publish("edge.cdn.example", last_byte);
        assert_eq!(lab.captures(question), [is_captured; 2], "{question}");
    }
}

#[test]
fn answers_that_rotate_with_a_ttl_of_zero_are_captured_each_time_and_stay_so() {
    let lab = Names::selecting(&[API]);
    let (leaks, mut all) = (count_leaks(&lab.rig), Vec::new());
    for last_byte in 100..130 {
        all.extend(lab.publish(API, last_byte));
        assert_eq!(lab.captures(API), [true; 2]);
    }
    assert!(all.into_iter().all(|address| lab.is_captured(address)));
    assert_eq!(leaks.packets(), 0);
}

#[test]
fn long_answers_count_over_tcp_and_in_fragments_with_offloads_and_without() {
    for server in [Host::address, Host::address6] {
        let lab = Names::with_server_at(server, &[API]);
        lab.dns.set_mode(Mode::Unbounded);
        let stream = lab.rig.pod.connect(lab.server);
        let cases = [(true, true), (true, false), (false, true), (false, false)];
        for (last_byte, (has_offloads, by_tcp)) in (100..).zip(cases) {
            lab.host.set_offloads(has_offloads);
            lab.rig.pod.set_offloads(has_offloads);
            let last = lab.publish(API, last_byte)[0];
            lab.dns.set(API, &many_ending_in(last));
            let answer = match by_tcp {
                true => ask_over(&stream, API).unwrap(),
                false => lab.look_up(API, true),
            };
            assert!(lab.is_captured(last), "{has_offloads} {by_tcp}");
            assert_eq!(answer, many_ending_in(last));
        }
        assert_eq!(lab.rig.pod.counter("TcpInCsumErrors"), 0);
    }
}

#[test]
fn a_shared_address_goes_by_the_highest_entry_whichever_name_is_dialled() {
    let mut lab = Names::selecting(&[]);
    let mut refusal = entry(API, 0);
    refusal["action"] = "refuse".into();
    let entries = [entry("*.partner.example", Rig::NUMBER), refusal];
    let plan = lab.plan(&[]).pod(Rig::UID, &lab.rig.pod, entries);
    lab.rig.agent.apply(&plan);
    let shared = lab.publish("www.partner.example", 100);
    lab.dns.set("unrelated.example", &shared);
    lab.dns.set(API, &shared);

    assert_eq!(lab.captures("unrelated.example"), [false; 2]);
    assert_eq!(lab.captures("www.partner.example"), [true; 2]);
    assert_eq!(lab.captures("unrelated.example"), [true; 2]);
    assert_refused(&lab.rig.pod, (lab.look_up(API, true)[0], 443).into());

    // What is known is judged anew, with no further lookup.
    lab.select(&["*.partner.example"]);
    assert!(lab.is_captured(shared[0]));
    lab.select(&["*.other.example"]);
    assert!(!lab.is_captured(shared[0]));
}

#[test]
fn without_an_agent_lookups_wait_and_what_was_learnt_holds() {
    let mut lab = Names::selecting(&[API]);
    let other = lab.rig.node().add_host_behind();
    let (leaks, stream) = (count_leaks(&lab.rig), lab.rig.pod.connect(lab.server));
    let first = lab.publish(API, 100);
    assert_eq!(lab.captures(API), [true; 2]);

    lab.rig.agent.kill();
    let second = lab.publish(API, 101);
    let unanswered = ask(&lab.rig.pod, lab.server, API, true, SILENCE).unwrap_err();
    assert_eq!(unanswered.kind(), ErrorKind::WouldBlock);
    assert_eq!(
        ask(&other, lab.server, API, true, PATIENCE).unwrap(),
        second[..1]
    );
    assert!(lab.is_captured(first[0]));

    lab.select(&[API]);
    assert_eq!(lab.captures(API), [true; 2]);
    assert!(first.into_iter().all(|address| lab.is_captured(address)));
    let unframed = ask_over(&stream, API).unwrap_err();
    assert_eq!(unframed.kind(), ErrorKind::ConnectionReset);
    assert_eq!(leaks.packets(), 0);
}

#[test]
fn a_new_agent_answers_and_learns_before_it_has_a_plan() {
    let mut lab = Names::selecting(&[API]);
    lab.rig.agent.kill();
    lab.rig.agent.resume(&lab.rig.pod);
    lab.publish(API, 100);
    let answer = eventually_some("a lookup is answered", || {
        ask(&lab.rig.pod, lab.server, API, true, SILENCE).ok()
    });
    assert!(lab.is_captured(answer[0]));

    lab.select(&[API]);
    assert!(lab.is_captured(answer[0]));
}

#[test]
fn a_server_that_is_not_listed_teaches_nothing_and_is_not_held_up() {
    let mut lab = Names::selecting(&[API]);
    let host = lab.rig.node().add_host_behind();
    let unlisted = NameServer::start(&host, Duration::ZERO);
    let addresses = lab.publish(API, 100);
    unlisted.set(API, &addresses);
    let answer = ask(&lab.rig.pod, host.at(53), API, true, PATIENCE).unwrap();
    assert!(!lab.is_captured(answer[0]));

    let mut plan = lab.plan(&[API]);
    plan.dns_servers = vec![host.address()];
    lab.rig.agent.apply(&plan);
    let answer = ask(&lab.rig.pod, host.at(53), API, true, PATIENCE).unwrap();
    assert!(lab.is_captured(answer[0]));
    lab.rig.agent.kill();
    assert!(!lab.is_captured(lab.look_up(API, false)[0]));
}

#[test]
fn a_pod_that_no_longer_has_names_needs_no_agent_for_its_lookups() {
    let mut lab = Names::selecting(&[API]);
    lab.publish(API, 100);
    assert_eq!(lab.captures(API), [true; 2]);
    let taps = |pod: &Host| pod.proc_net("packet").lines().count() - 1;
    assert_eq!(taps(&lab.rig.pod), 1);

    lab.select(&["203.0.113.0/24"]);
    eventually_eq("the agent's socket has gone", 0, || taps(&lab.rig.pod));
    lab.rig.agent.kill();
    assert_eq!(lab.captures(API), [false; 2]);
}

#[test]
fn one_pods_flood_of_answers_neither_starves_nor_teaches_another() {
    let mut lab = Names::selecting(&[]);
    let greedy = lab.rig.node().add_host_behind();
    let entries = [entry("*.partner.example", Rig::NUMBER)];
    let plan = lab
        .plan(&["*.partner.example"])
        .pod("greedy", &greedy, entries);
    lab.rig.agent.apply(&plan);
    let its_own = lab.publish("greedy.partner.example", 99)[0];
    lab.dns
        .set("greedy.partner.example", &many_ending_in(its_own)[215..]);

    // One answer is repeated from a second server's address, faster than the agent reads.
    let socket = greedy.udp(lab.server);
    socket
        .send(&dns::query("greedy.partner.example", true))
        .unwrap();
    let mut answer = vec![0; 512];
    let length = socket.recv(&mut answer).unwrap();
    let second = lab.host.bind_udp((lab.host.address6(), 53).into());
    let mut plan = plan;
    plan.dns_servers.push(lab.host.address6());
    lab.rig.agent.apply(&plan);
    let is_over = AtomicBool::new(false);
    let sent = thread::scope(|scope| {
        let flood = scope.spawn(|| {
            let rounds = (0..2_000_000).take_while(|_| !is_over.load(Ordering::Relaxed));
            let send = |_: &u32| {
                second
                    .send_to(&answer[..length], (greedy.address6(), 9))
                    .is_ok()
            };
            rounds.filter(send).count() as u64
        });
        for last_byte in 100..105 {
            lab.publish(API, last_byte);
            assert_eq!(lab.captures(API), [true; 2]);
        }
        is_over.store(true, Ordering::Relaxed);
        flood.join().unwrap()
    });
    let handed_on = greedy.counter("Udp6NoPorts");
    assert!((1..sent).contains(&handed_on), "{handed_on} of {sent}");
    assert!(!lab.is_captured(its_own));
}
