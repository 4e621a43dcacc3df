//! Only a RST or FIN that the receiver would believe ends a flow.
//!
//! The connections are real. The segments made by hand reach the proxy's program and go no
//! further, so what ends a flow here is the proxy's own judgement.

use outfall_tests::raw::{ACK, FIN, Ingress, Packet, RST, Segment, Verdict, sequence_numbers};

use super::*;

const CLIENT: usize = 0;
const TARGET: usize = 1;
/// Distances from the next sequence number, all beyond the widest window that is offered.
const OUTSIDE: [i32; 5] = [1 << 26, -(1 << 26), 1 << 30, -(1 << 30), i32::MIN];

struct Connection<'a> {
    ingress: &'a Ingress,
    stream: TcpStream,
    /// Source and destination of each side's packets, as they reach the proxy.
    ends: [(SocketAddr, SocketAddr); 2],
}

impl Connection<'_> {
    /// Sends a segment whose numbers lie this far from the right ones.
    fn forge(&self, side: usize, flags: u8, seq_by: i32, ack_by: i32) {
        let next = sequence_numbers(&self.stream);
        let seq = next[side].wrapping_add_signed(seq_by);
        let segment = Segment::new(flags, seq, next[1 - side].wrapping_add_signed(ack_by));
        let (from, to) = self.ends[side];
        let packet = Packet::tcp(from, to, &segment, &[]).bytes();
        assert_eq!(self.ingress.run(to.is_ipv6(), &packet).0, Verdict::Redirect);
    }

    /// Both FINs and the last ACK.
    fn forge_close(&self, first: usize, by: i32) {
        self.forge(first, FIN | ACK, by, 0);
        self.forge(1 - first, FIN | ACK, by, 1);
        self.forge(first, ACK, by.wrapping_add(1), 1);
    }
}

fn ends_only_inside_the_window(end: impl Fn(&Connection, usize, i32)) {
    let lab = Lab::wired(Wiring {
        dual_stack: true,
        ..Wiring::default()
    });
    let server = lab.target.echo(TARGET_PORT);
    let six = Service::new("six", lab.target.address6()).tcp(LISTEN_PORT + 1, TARGET_PORT);
    let proxy = lab.start_proxy(lab.config().service(six));
    let ingress = Ingress::of(&lab, &proxy);
    let services = [
        ("echo", proxy.at(LISTEN_PORT), lab.target.address()),
        (
            "six",
            (proxy.address6(), LISTEN_PORT + 1).into(),
            lab.target.address6(),
        ),
    ];

    for (service, front, target) in services {
        for side in [CLIENT, TARGET] {
            let stream = hold(&lab.client, front, 1).remove(0);
            let ends = [
                (stream.local_addr().unwrap(), front),
                ((target, TARGET_PORT).into(), last_peer(&server)),
            ];
            let connection = Connection {
                ingress: &ingress,
                stream,
                ends,
            };
            for distance in OUTSIDE {
                end(&connection, side, distance);
                assert_eq!(
                    proxy.active(service),
                    1,
                    "{service}, side {side}, {distance} off"
                );
                connection.stream.echo(1, 1000).unwrap();
            }
            end(&connection, side, 0);
            assert_eq!(proxy.active(service), 0, "{service}, side {side}");
        }
    }
}

#[test]
fn a_rst_ends_a_flow_only_inside_the_window() {
    ends_only_inside_the_window(|connection, side, by| connection.forge(side, RST | ACK, by, 0));
}

#[test]
fn fins_end_a_flow_only_inside_the_window() {
    ends_only_inside_the_window(|connection, side, by| connection.forge_close(side, by));
}
