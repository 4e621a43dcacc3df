//! The port that a marker points to.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    io,
    net::Ipv6Addr,
    sync::{Arc, Mutex, PoisonError},
};

use hyper::{StatusCode, header::HeaderValue, http::request::Parts};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{
    model::{
        Port,
        survey::Beacon,
        witness::{MARKER_HEADER, Token},
    },
    net::server::{
        self, Router, Seat,
        answer::{Answer, TEXT, answer},
    },
};

/// How many ports are drawn in search of a fresh one.
const DRAWS: usize = 64;

/// Opens beacons. Clones share what they remember.
#[derive(Clone, Default)]
pub(super) struct Beacons {
    /// A node that is stuck with an earlier marker would reach a new token on that marker's port,
    /// and the data plane takes a listen port's connections. So neither is ever used.
    spent: Arc<Mutex<HashSet<Port>>>,
}

struct Signal(HeaderValue);

impl Router for Signal {
    async fn answer(&self, _: &Parts, _: &Seat) -> Answer {
        let mut answer = answer(StatusCode::OK, TEXT, "");
        answer.headers_mut().insert(MARKER_HEADER, self.0.clone());
        answer
    }
}

impl Beacons {
    pub fn avoid(&self, ports: &[Port]) {
        let mut spent = self.spent.lock().unwrap_or_else(PoisonError::into_inner);
        spent.extend(ports);
    }

    /// Takes the first fresh port `from` that one upwards, or else any that the kernel offers.
    pub fn open(&self, from: Option<Port>) -> io::Result<Beacon> {
        let bind = |port| server::bind((Ipv6Addr::UNSPECIFIED, port).into());
        let wanted = from.into_iter().flat_map(|port| port.get()..=u16::MAX);
        let mut wanted = wanted.take(DRAWS / 2).filter_map(|port| bind(port).ok());
        let (port, listener) = self.fresh(|| wanted.next().map_or_else(|| bind(0), Ok))?;
        // The standard library keys these hashes from the kernel's random source.
        let half = || u128::from(RandomState::new().hash_one(port));
        let token = Token(half() << 64 | half());
        let header = HeaderValue::try_from(token.to_string()).map_err(io::Error::other)?;
        let closing = CancellationToken::new();
        tokio::spawn(server::serve(listener, Signal(header), closing.clone()));
        Ok(Beacon {
            port,
            token,
            guard: Box::new(closing.drop_guard()),
        })
    }

    fn fresh(
        &self,
        mut bind: impl FnMut() -> io::Result<TcpListener>,
    ) -> io::Result<(Port, TcpListener)> {
        let mut spent = self.spent.lock().unwrap_or_else(PoisonError::into_inner);
        for _ in 0..DRAWS {
            let listener = bind()?;
            let port = Port::new(listener.local_addr()?.port());
            if let Some(port) = port.filter(|&port| spent.insert(port)) {
                return Ok((port, listener));
            }
        }
        Err(io::Error::other(
            "no ephemeral port is left that no marker has used",
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn no_port_serves_two_markers() {
        let beacons = Beacons::default();
        let bind = |port| server::bind(([127, 0, 0, 1], port).into());
        let (first, _) = beacons.fresh(|| bind(0)).unwrap();
        assert!(beacons.fresh(|| bind(first.get())).is_err());
        let mut offers = [first.get()].into_iter();
        let second = beacons.clone().fresh(|| bind(offers.next().unwrap_or(0)));
        assert_ne!(second.unwrap().0, first);
    }
}
