//! A handshake under way keeps its place, and those that find none are refused at once.

use outfall_tests::raw::HalfOpener;

use super::*;

const ROOM: usize = 256;
const DISTANCE: Duration = Duration::from_millis(300);

/// Whether a connection that was begun has been accepted or refused. A refusal is told once.
fn answer(stream: &TcpStream) -> Outcome {
    match stream.take_error().unwrap().map(|error| error.kind()) {
        Some(ErrorKind::ConnectionRefused) => Outcome::Refused,
        Some(other) => Outcome::Failed(other),
        None if stream.peer_addr().is_ok() => Outcome::Served,
        None => Outcome::Unanswered,
    }
}

/// Sends on all before it reads from any, so that a distant peer costs one delay.
#[track_caller]
fn all_echo(streams: &[TcpStream]) {
    for (seed, stream) in (0..).zip(streams) {
        stream.send_seeded(seed, 100).expect("it is open");
    }
    for (seed, stream) in (0..).zip(streams) {
        stream.expect_seeded(seed, 100).expect("it works");
    }
}

fn what_fits_is_served(shortage: Shortage) {
    const HELD: usize = 216;
    const FITS: usize = ROOM - HELD;
    const ATTEMPTS: usize = 2400;
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(shortage.limit(lab.config(), ROOM));
    let front = proxy.at(LISTEN_PORT);
    let mut open: Vec<_> = (0..HELD).map(|_| lab.client.connect(front)).collect();
    let _far = lab.target.delay_arrivals(DISTANCE);

    let attempts: Vec<_> = paced(ATTEMPTS, 400)
        .map(|_| lab.client.begin_connect(front))
        .collect();

    let outcomes: Vec<_> = attempts.iter().map(answer).collect();
    assert_eq!(
        [Outcome::Served, Outcome::Refused, Outcome::Unanswered].map(|kind| kind.count(&outcomes)),
        [FITS, ATTEMPTS - FITS, 0],
        "served, refused and left waiting"
    );
    // On a busy machine, those that were let in may have asked twice.
    let repeated = lab.client.counter("TcpExtTCPSynRetrans") as usize;
    assert!(repeated <= FITS, "{repeated} SYNs were sent again");
    assert_eq!(shortage.refusals(&proxy), ATTEMPTS - FITS);
    open.extend(
        attempts
            .into_iter()
            .filter(|attempt| attempt.peer_addr().is_ok()),
    );
    open.chunks(64).for_each(all_echo);
}

#[test]
fn a_nearly_full_table_serves_what_fits_and_refuses_the_rest_at_once() {
    what_fits_is_served(Shortage::Slots);
}

#[test]
fn a_nearly_used_up_range_of_ports_serves_what_fits_and_refuses_the_rest_at_once() {
    what_fits_is_served(Shortage::Ports);
}

/// With a distant target the flood meets handshakes that await a SYN-ACK; with a distant client,
/// ones that await the last ACK.
fn a_flood_spares_handshakes(shortage: Shortage, distant: fn(&Lab) -> &Host) {
    const UNDER_WAY: usize = 20;
    const FLOOD: usize = 4 * ROOM;
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let config = lab.config().set("timeouts.tcpHandshake", "1h");
    let proxy = lab.start_proxy(shortage.limit(config, ROOM));
    let front = proxy.at(LISTEN_PORT);
    let mut flood = HalfOpener::new(&lab);
    let _far = distant(&lab).delay_arrivals(2 * DISTANCE);
    let streams: Vec<_> = (0..UNDER_WAY)
        .map(|_| lab.client.begin_connect(front))
        .collect();

    (0..FLOOD).for_each(|_| flood.open(front));

    all_echo(&streams);
    // The last eighth may be kept from a client that completes no handshake.
    let admitted = UNDER_WAY + FLOOD - shortage.refusals(&proxy);
    assert!(
        (ROOM - ROOM / 8..=ROOM).contains(&admitted),
        "{admitted} were let in"
    );
    let late = eventually_some("the flood's stale handshakes make room", || {
        lab.client.try_connect(front).ok()
    });
    all_echo(&[late]);
}

#[test]
fn a_syn_flood_that_fills_the_table_resets_no_handshake_under_way() {
    a_flood_spares_handshakes(Shortage::Slots, |lab| &lab.client);
}

#[test]
fn a_syn_flood_that_takes_every_port_resets_no_handshake_under_way() {
    a_flood_spares_handshakes(Shortage::Ports, |lab| &lab.target);
}
