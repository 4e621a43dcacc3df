//! What the API proxy adds to a request, beside `kubectl proxy`.
//!
//! Each way to one real API server keeps one connection. They take turns request by request, in a
//! shuffled order, so whatever else slows the machine hits them alike.

use std::time::Instant;

use serde::Serialize;
use serde_json::json;

use super::{Spread, report::machine};
use crate::{
    api::{ApiProxy, Caller, Wire},
    cluster::ApiServer,
};

pub const ROUNDS: usize = 5000;
const WARM_UP: usize = 200;
const REQUEST: &str = "GET /api/v1/namespaces/default";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub way: &'static str,
    pub microseconds: Spread,
    /// Less the direct request of the same round.
    pub added: Spread,
}

/// The first way is the direct one, and the second `kubectl proxy`.
pub fn measure(rounds: usize) -> Vec<Figures> {
    let server = ApiServer::start();
    let (netns, api) = (server.netns(), server.access());
    let proxy = |settings| ApiProxy::start(netns, (api.address, &api.ca), api.token, settings);
    let noauth = proxy(json!({"mode": "noauth"}));
    let auth = proxy(json!({"allowSystem": ["system:masters"]}));
    // The same user on every way, so that authorizing costs the same.
    let admin = auth.authority.user("admin", &["system:masters"]);
    let token = format!("Authorization: Bearer {}", api.token);
    let plain = netns.connect(api.plain);
    plain.set_nodelay(true).expect("set a flag");
    let mut ways: [(_, Wire, &[&str]); 4] = [
        (
            "direct",
            Caller::new(&api.ca, None).connect(netns, api.address),
            &[&token],
        ),
        ("kubectl proxy", Wire::over(plain), &[]),
        ("Outfall, noauth", noauth.connect(None), &[&token]),
        ("Outfall, auth", auth.connect(Some(&admin)), &[]),
    ];

    let (mut random, mut order) = (fastrand::Rng::with_seed(1), [0, 1, 2, 3]);
    let round = |_| {
        random.shuffle(&mut order);
        let mut times = [0.0; 4];
        for index in order {
            let ((name, wire, headers), start) = (&mut ways[index], Instant::now());
            let answer = wire.call(REQUEST, headers);
            times[index] = start.elapsed().as_secs_f64() * 1e6;
            assert_eq!(answer.status, 200, "{name}: {answer:?}");
        }
        times
    };
    let times = Vec::from_iter((0..WARM_UP + rounds).map(round)).split_off(WARM_UP);
    let figures = ways.iter().enumerate().map(|(index, way)| Figures {
        way: way.0,
        microseconds: Spread::of(times.iter().map(|round| round[index])),
        added: Spread::of(times.iter().map(|round| round[index] - round[0])),
    });
    figures.collect()
}

pub fn markdown(figures: &[Figures]) -> String {
    let mut text = format!(
        "{}. Medians, with the quartiles of the difference.\n\n\
         | way | µs a request | added | no more than kubectl proxy, and under 1 ms |\n|---|---|---|---|\n",
        machine()
    );
    for (
        index,
        Figures {
            way,
            microseconds,
            added,
        },
    ) in figures.iter().enumerate()
    {
        let verdict = match added.median <= figures[1].added.median && added.median < 1000.0 {
            _ if index < 2 => "",
            true => "met",
            false => "missed",
        };
        let Spread { median, low, high } = added;
        text += &format!(
            "| {way} | {:.0} | {median:+.0} ({low:.0} to {high:.0}) | {verdict} |\n",
            microseconds.median
        );
    }
    text
}
