//! A migration's pause. TCP repeats whatever it loses, except a RST.

use std::{io::ErrorKind, thread, time::Instant};

use super::*;

/// Resets connections, by the client and the target in turn, while a migration is paused. Returns
/// the other ends of those, which are none if the pause was missed.
fn reset_during_a_pause(proxy: &Proxy, pairs: &mut Vec<[TcpStream; 2]>) -> Vec<TcpStream> {
    const MOST: usize = 50;
    // A pause is over in milliseconds, so this does not rest between its looks.
    let began = Instant::now();
    while !proxy.log().contains("pausing") {
        assert!(began.elapsed() < stretched(PATIENCE), "no pause");
    }
    let mut survivors = Vec::new();
    while survivors.len() < MOST && !proxy.log().contains("migrated") {
        let mut pair = pairs.pop().unwrap();
        pair.rotate_left(pairs.len() % 2);
        let [resetting, other] = pair;
        resetting.reset();
        survivors.push(other);
        thread::sleep(Duration::from_micros(300));
    }
    survivors
}

#[test]
fn a_rst_during_the_pause_ends_its_flow_and_reaches_the_other_end() {
    const RESETS: usize = 100;
    const MOST_MIGRATIONS: usize = 50;
    let lab = Lab::new();
    let target = lab.target.listen(TARGET_PORT);
    let sized = |more: usize| lab.config().set("limits.flows", 4096 + more);
    let mut proxy = lab.start_proxy(sized(0));
    let pair = |_| [lab.client.connect(proxy.at(LISTEN_PORT)), target.accept().0];
    let mut pairs: Vec<_> = (0..2 * RESETS).map(pair).collect();

    let mut survivors = Vec::new();
    for migration in 1..=MOST_MIGRATIONS {
        proxy.kill();
        proxy.launch(sized(migration));
        survivors.extend(reset_during_a_pause(&proxy, &mut pairs));
        eventually("the successor is ready", || {
            proxy
                .try_get("/readyz")
                .is_some_and(|answer| answer.status == 200)
        });
        if survivors.len() >= RESETS {
            break;
        }
    }

    assert!(survivors.len() >= RESETS, "the pauses were missed");
    // They send nothing, which would draw a second RST. An error is told once.
    let is_unaware = |end: &TcpStream| {
        let error = end.take_error().unwrap();
        error.is_none_or(|error| error.kind() != ErrorKind::ConnectionReset)
    };
    eventually_eq("unaware ends, and active flows", (0, pairs.len()), || {
        survivors.retain(is_unaware);
        (survivors.len(), proxy.active("echo") as usize)
    });
    for [near, far] in &pairs {
        near.send_seeded(1, 100).unwrap();
        far.expect_seeded(1, 100).expect("the others are untouched");
    }
}
