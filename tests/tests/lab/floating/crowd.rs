//! The crowd itself, with no proxy: it must notice what the other scenarios rely on it to notice.

use std::io::ErrorKind;

use super::*;

#[test]
fn a_crowd_tells_an_orderly_end_from_a_reset_a_time_out_and_wrong_bytes() {
    let group = Group::new(1);
    let (host, target) = (&group.members[0], &group.lab.target);
    let fronts = [
        target.at(TARGET_PORT),
        (target.address6(), TARGET_PORT).into(),
    ];
    let ends = |census: Census| {
        let mut ends: Vec<_> = census.0.iter().map(|fate| fate.end).collect();
        ends.dedup();
        ends
    };
    let tcp = Crowd {
        udp: 0,
        ..Crowd::to(fronts)
    };

    let crowd = Crowd {
        per_second: 100,
        ..Crowd::to(fronts)
    };
    let crowd = crowd.start(host);
    crowd.await_short(20);
    let census = crowd.stop();
    census.assert_none_lost();
    let counts = [Kind::Busy, Kind::Idle, Kind::Udp].map(|kind| census.count(kind));
    assert_eq!(counts, [8, 8, 4]);
    assert_eq!(group.server.sources().len(), 2);

    let _parrot = target.serve(
        7001,
        Behaviour::Source {
            seed: 1,
            length: 64,
        },
    );
    let mut misled = tcp.clone();
    misled.fronts = vec![target.at(7001)];
    assert_eq!(ends(misled.start(host).stop()), [End::WrongBytes]);

    let crowd = tcp.clone().start(host);
    target.nft(
        "table inet closed { chain input {
            type filter hook input priority filter; meta l4proto tcp reject with tcp reset
        }; }",
    );
    assert_eq!(ends(crowd.stop()), [End::Reset]);
    let refused = End::Failed(ErrorKind::ConnectionRefused);
    assert_eq!(ends(tcp.clone().start(host).stop()), [refused]);

    group.lab.isolate(host);
    let mut impatient = tcp;
    impatient.patience = Duration::from_millis(200);
    assert_eq!(ends(impatient.start(host).stop()), [End::TimedOut]);
}
