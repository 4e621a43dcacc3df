//! The connections that are served in a second, when three times as many are asked for as fit.
//!
//! Time goes in steps. Each step makes three attempts, and a connection that is served stays open
//! for as many steps as there is room for connections. At best, one is served in each step.

use std::{
    collections::VecDeque,
    io::{ErrorKind, Read},
    net::{SocketAddr, TcpStream},
    path::PathBuf,
    time::Instant,
};

use serde_json::json;

use super::{Arena, Rounds, Row, Shortage, by_round, lone_service};
use crate::{
    Service,
    bench::{
        Spread,
        lane::{Family::V4, LISTEN_PORT, Lane, TARGET_PORT},
        workloads::{Slice, exchange, listen},
    },
};

const ROOM: u32 = 1024;
/// A port that admits nobody.
const CLOSED_PORT: u16 = LISTEN_PORT + 1;

pub fn ratio(shortage: Shortage) -> String {
    format!("threefold overload, {}: rate ÷ the peak", shortage.name())
}

pub fn rows(arena: &Arena) -> Vec<Row> {
    let of_build = |build: &PathBuf| {
        let roomy = arena.lane(build, |lane| {
            let closed = Service::new("closed", lane.target(V4).ip()).set("allowFrom", json!([]));
            lone_service(lane, 1).service(closed.tcp(CLOSED_PORT, TARGET_PORT + 1))
        });
        let [ports, slots] = Shortage::BOTH
            .map(|shortage| arena.lane(build, |lane| shortage.limit(lone_service(lane, 1), ROOM)));
        // At the peak the clients do the same work: their surplus is refused, with no search.
        [
            (roomy, CLOSED_PORT),
            (ports, LISTEN_PORT),
            (slots, LISTEN_PORT),
        ]
    };
    let lanes: Vec<_> = arena.builds.iter().flat_map(of_build).collect();
    let slices = lanes.iter().map(|(lane, port)| steps(arena, lane, *port));
    let samples = arena.race("overload", slices.collect(), arena.effort.rounds / 5);

    let peak = |build: &[Rounds]| Spread::of(build[0].iter().map(|round| round[0]));
    let mut rows = vec![Row {
        measure: "peak, connections a second".into(),
        figures: samples.chunks(3).map(peak).collect(),
    }];
    for (slice, shortage) in (1..).zip(Shortage::BOTH) {
        let share = |build: &[Rounds]| by_round(&build[slice], &build[0], |own, peak| own / peak);
        rows.push(Row {
            measure: ratio(shortage),
            figures: samples.chunks(3).map(share).collect(),
        });
    }
    rows
}

/// Connections served a second, over one connection's life. Two attempts in three go to
/// `surplus_port`.
fn steps(arena: &Arena, lane: &Lane, surplus_port: u16) -> Slice {
    let (listener, front) = (listen(&arena.lab, lane, V4), lane.front(V4));
    let surplus = SocketAddr::new(front.ip(), surplus_port);
    let (mut open, mut step) = (VecDeque::<(u32, TcpStream, TcpStream)>::new(), 0);
    Box::new(move || {
        let (start, mut served) = (Instant::now(), 0);
        for _ in 0..ROOM {
            step += 1;
            while let Some((_, client, mut target)) = open.pop_front_if(|(end, ..)| *end == step) {
                drop(client);
                assert_eq!(target.read(&mut [0]).expect("the client's FIN"), 0);
            }
            // The load builds up evenly, or connections would come and go in waves.
            let attempts = if step <= ROOM { 1 } else { 3 };
            for to in &[front, surplus, surplus][..attempts] {
                match TcpStream::connect(to) {
                    Ok(client) => {
                        let (target, _) = listener.accept().expect("accept");
                        exchange(&client, &target);
                        open.push_back((step + ROOM, client, target));
                        served += 1;
                    }
                    Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionRefused),
                }
            }
        }
        vec![f64::from(served) / start.elapsed().as_secs_f64()]
    })
}
