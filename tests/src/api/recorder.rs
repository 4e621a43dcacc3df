//! An upstream that keeps the head of every request.

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex, Weak},
    thread,
    time::Duration,
};

use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::{Credential, Head, Wire, wire::provider};
use crate::{Netns, PATIENCE, eventually_some};

/// A request with this header is left for the scenario to answer. Any other gets its body back.
pub const HOLD: &str = "Hold: 1";

/// It stops when it is dropped.
pub struct Recorder {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    seen: Vec<Head>,
    held: Vec<Wire>,
    /// Parts of request lines, each with the body to answer.
    canned: Vec<(String, String)>,
}

impl Recorder {
    /// On loopback.
    pub fn start(netns: &Netns, credential: &Credential) -> Self {
        let (chain, key) = credential.der();
        let config = ServerConfig::builder_with_provider(provider());
        let config = config.with_safe_default_protocol_versions().expect("TLS");
        let config = config.with_no_client_auth().with_single_cert(chain, key);
        let config = Arc::new(config.expect("a pair"));
        let listener = netns
            .run(|| TcpListener::bind("127.0.0.1:0"))
            .expect("listen");
        listener.set_nonblocking(true).expect("set a flag");
        let recorder = Self {
            address: listener.local_addr().expect("its address"),
            state: Arc::default(),
        };
        let state = Arc::downgrade(&recorder.state);
        thread::spawn(move || {
            while state.strong_count() > 0 {
                let Ok((socket, _)) = listener.accept() else {
                    thread::sleep(Duration::from_millis(5));
                    continue;
                };
                let (config, state) = (config.clone(), state.clone());
                thread::spawn(move || converse(socket, config, &state));
            }
        });
        recorder
    }

    /// From now on, requests whose line has `part` in it get this body.
    pub fn answer(&self, part: &str, body: &str) {
        (self.state.lock().unwrap().canned).push((part.into(), body.into()));
    }

    pub fn seen(&self) -> Vec<Head> {
        self.state.lock().unwrap().seen.clone()
    }

    #[track_caller]
    pub fn last(&self) -> Head {
        self.seen().pop().expect("a request")
    }

    /// The connection of a request with [`HOLD`], just after its head.
    #[track_caller]
    pub fn held(&self) -> Wire {
        eventually_some("a request is held", || {
            self.state.lock().unwrap().held.pop()
        })
    }
}

fn converse(
    socket: TcpStream,
    config: Arc<ServerConfig>,
    state: &Weak<Mutex<State>>,
) -> Option<()> {
    socket.set_read_timeout(Some(PATIENCE)).ok()?;
    let tls = ServerConnection::new(config).ok()?;
    let mut wire = Wire::over(StreamOwned::new(tls, socket));
    loop {
        let (head, state) = (wire.head().ok()?, state.upgrade()?);
        state.lock().unwrap().seen.push(head.clone());
        if !head.all("hold").is_empty() {
            state.lock().unwrap().held.push(wire);
            return None;
        }
        let canned = state.lock().unwrap().canned.clone();
        drop(state);
        let canned = canned
            .into_iter()
            .rfind(|answer| head.line.contains(&answer.0));
        let body = canned.map_or(wire.body(&head).ok()?, |answer| answer.1);
        let answer = format!(
            "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        wire.try_send(&answer).ok()?;
    }
}
