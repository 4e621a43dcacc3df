//! A UDP flow keeps its port and its slot until it expires, and no longer.

use outfall_tests::traffic::{echo_datagram, expect_datagram, seeded_bytes};

use super::*;

fn late_replies_reach_their_senders(shortage: Shortage) {
    const CLIENTS: usize = 14;
    let lab = Lab::new();
    let target = lab.target.bind_udp(lab.target.at(TARGET_PORT));
    let config = sharing_a_target(&lab, &["first", "second"]);
    let proxy = lab.start_proxy(shortage.limit(config, 16));
    let send = |service: u16| -> Vec<_> {
        let (front, first) = (
            proxy.at(LISTEN_PORT + service),
            usize::from(service) * CLIENTS,
        );
        (first..first + CLIENTS)
            .map(|number| Request::send(&lab.client, front, number))
            .collect()
    };

    let mut requests = send(0);
    // Longer than a TCP handshake is safe from eviction.
    thread::sleep(Duration::from_secs(4));
    requests.extend(send(1));
    answer_all(&target);

    let outcomes: Vec<_> = requests.iter().map(Request::outcome).collect();
    let [served, refused] = [Outcome::Served, Outcome::Refused].map(|kind| kind.count(&outcomes));
    assert_eq!(served + refused, 2 * CLIENTS, "{outcomes:?}");
    assert!((CLIENTS..=16).contains(&served), "{outcomes:?}");
    assert_eq!(shortage.refusals(&proxy), refused);
}

#[test]
fn two_services_on_sixteen_ports_get_their_own_late_replies_and_the_surplus_is_refused() {
    late_replies_reach_their_senders(Shortage::Ports);
}

#[test]
fn two_services_in_sixteen_slots_get_their_own_late_replies_and_the_surplus_is_refused() {
    late_replies_reach_their_senders(Shortage::Slots);
}

#[test]
fn a_single_exchange_gives_up_its_port_after_thirty_seconds_and_a_stream_keeps_its_own() {
    const PER_SECOND: u32 = 20;
    let in_seconds = |seconds: u32| (seconds * PER_SECOND) as usize;
    let lab = Lab::new();
    let server = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(Shortage::Ports.limit(lab.config(), in_seconds(34)));
    let front = proxy.at(LISTEN_PORT);
    let stream = lab.client.udp(front);
    paced(4, 1).for_each(|seed| echo_datagram(&stream, seed as u64, 100).unwrap());
    let sources = server.peers();

    let fresh = |number| {
        let socket = lab.client.udp(front);
        (echo_datagram(&socket, number as u64, 100), socket)
    };
    let exchanges: Vec<_> = paced(in_seconds(38), PER_SECOND).map(fresh).collect();

    let lost = exchanges.iter().filter(|(echo, _)| echo.is_err()).count();
    assert_eq!(lost, 0, "lost, of {}", exchanges.len());
    let peers = server.peers().split_off(sources.len());
    // The port of the first exchange was not handed on early.
    assert!(!peers[1..in_seconds(28)].contains(&peers[0]));
    assert!(!peers.contains(&sources[0]), "the stream lost its port");
    drop(server);
    let target = lab.target.bind_udp(lab.target.at(TARGET_PORT));
    target.send_to(&seeded_bytes(9, 100), sources[0]).unwrap();
    expect_datagram(&stream, 9, 100).expect("the silent stream still hears its target");
}
