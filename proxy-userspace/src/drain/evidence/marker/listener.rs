//! The port that a marker points to. It answers every request with the marker's token.

use std::{
    collections::HashSet,
    io,
    net::Ipv6Addr,
    sync::{Arc, Mutex, PoisonError},
};

use hyper::{StatusCode, header::HeaderValue, http::request::Parts};
use ring::rand::{self, SystemRandom};
use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    model::{
        Port,
        witness::{MARKER_HEADER, Token},
    },
    net::server::{
        self, ConnectionSlot, Router,
        answer::{Answer, TEXT, answer},
    },
};

/// How many ports are drawn in search of a fresh one.
const DRAWS: usize = 64;

/// Dropping it closes the port.
pub struct MarkerListener {
    pub port: Port,
    pub token: Token,
    _closing: DropGuard,
}

/// Opens listeners, each with a port and a token that no earlier one had. Clones share it.
#[derive(Clone, Default)]
pub struct MarkerPorts {
    /// A node that is stuck with an earlier marker would reach a new token on that marker's port,
    /// and the datapath takes a listen port's connections. So neither is ever used.
    spent: Arc<Mutex<HashSet<Port>>>,
}

struct TokenHeader(HeaderValue);

impl Router for TokenHeader {
    async fn answer(&self, _: &Parts, _: &ConnectionSlot) -> Answer {
        let mut answer = answer(StatusCode::OK, TEXT, "");
        answer.headers_mut().insert(MARKER_HEADER, self.0.clone());
        answer
    }
}

impl MarkerPorts {
    pub fn avoid(&self, ports: &[Port]) {
        let mut spent = self.spent.lock().unwrap_or_else(PoisonError::into_inner);
        spent.extend(ports);
    }

    /// Takes the first fresh port `from` that one upwards, or else any that the kernel offers.
    pub fn open(&self, from: Option<Port>) -> io::Result<MarkerListener> {
        let bind = |port| server::bind((Ipv6Addr::UNSPECIFIED, port).into());
        let wanted = from.into_iter().flat_map(|port| port.get()..=u16::MAX);
        let mut wanted = wanted.take(DRAWS / 2).filter_map(|port| bind(port).ok());
        let (port, listener) = self.fresh(|| wanted.next().map_or_else(|| bind(0), Ok))?;
        let random = rand::generate(&SystemRandom::new());
        let random = random.map_err(|_| io::Error::other("the kernel gives no random bytes"))?;
        let token = Token(u128::from_ne_bytes(random.expose()));
        let header = HeaderValue::try_from(token.to_string()).map_err(io::Error::other)?;
        let closing = CancellationToken::new();
        tokio::spawn(server::serve(
            listener,
            TokenHeader(header),
            closing.clone(),
        ));
        Ok(MarkerListener {
            port,
            token,
            _closing: closing.drop_guard(),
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
        let marker_ports = MarkerPorts::default();
        let bind = |port| server::bind(([127, 0, 0, 1], port).into());
        let (first, _) = marker_ports.fresh(|| bind(0)).unwrap();
        assert!(marker_ports.fresh(|| bind(first.get())).is_err());
        let mut offers = [first.get()].into_iter();
        let second = marker_ports
            .clone()
            .fresh(|| bind(offers.next().unwrap_or(0)));
        assert_ne!(second.unwrap().0, first);
    }
}
