//! One process at a time owns a network namespace's data plane, and tells others who it is.
//!
//! The lock is an abstract Unix socket: it belongs to the namespace, needs no file, and goes
//! with the process however that ends. Whoever connects to it is sent the owner's [`Card`].

use std::{
    io::{self, Read},
    net::Shutdown,
    os::{linux::net::SocketAddrExt, unix::net},
    process,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, SystemTime},
};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

use super::error::{Doing, Error};

const NAME: &str = "outfall/dataplane";
/// How long to wait for the card. A stopped owner, or an older release, sends none.
const PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_CARD: usize = 1024;
/// The pause after a failed `accept`, as when descriptors have run out.
const REST: Duration = Duration::from_millis(100);

/// Other releases read this, so fields are only ever added.
#[derive(Serialize, Deserialize)]
struct Card {
    /// As the owner's own container counts.
    pid: u32,
    version: String,
    pod: Option<String>,
    since: String,
}

/// The right to change this network namespace's data plane. Dropping it gives that up.
pub struct Ownership {
    lock: Arc<Socket>,
    answering: Option<JoinHandle<()>>,
}

impl Ownership {
    /// `pod` names this process's Pod to those who come second.
    pub fn take(pod: Option<&str>) -> Result<Self, Error> {
        let action = "lock this network namespace";
        let name = net::SocketAddr::from_abstract_name(NAME).doing(action)?;
        let lock = match net::UnixListener::bind_addr(&name) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                let unknown = |error| format!("which one is unknown: {error}");
                return Err(Error::Owned(ask().unwrap_or_else(unknown)));
            }
            bound => Arc::new(Socket::from(bound.doing(action)?)),
        };
        let card = serde_json::to_vec(&Card {
            pid: process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            pod: pod.map(str::to_owned),
            since: humantime::format_rfc3339_seconds(SystemTime::now().max(SystemTime::UNIX_EPOCH))
                .to_string(),
        })
        .doing(action)?;
        let listener = Arc::clone(&lock);
        let answering = thread::Builder::new()
            .name("owner".into())
            .spawn(move || answer(&listener, &card))
            .doing(action)?;
        Ok(Self {
            lock,
            answering: Some(answering),
        })
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        if self.lock.shutdown(Shutdown::Both).is_ok() {
            self.answering.take().map(JoinHandle::join);
        }
    }
}

/// Reads nothing and never waits for a caller. Ends when the lock is shut down.
fn answer(lock: &Socket, card: &[u8]) {
    loop {
        match lock.accept() {
            Ok((caller, _)) => {
                let _ = caller.send_with_flags(card, nix::libc::MSG_DONTWAIT);
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            Err(_) => thread::sleep(REST),
        }
    }
}

fn ask() -> io::Result<String> {
    let mut socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.connect(&SockAddr::unix(format!("\0{NAME}"))?)?;
    let pid = getsockopt(&socket, PeerCredentials)?.pid();
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let mut card = [0; LONGEST_CARD];
    let length = socket.read(&mut card).unwrap_or(0);
    Ok(describe(pid, &card[..length]))
}

/// `pid` is the kernel's word, and 0 for a process that this container cannot see.
fn describe(pid: i32, card: &[u8]) -> String {
    let Ok(card) = serde_json::from_slice::<Card>(card) else {
        return match pid {
            0 => "a process in another container, which does not say more".to_owned(),
            pid => format!("process {pid}, which does not say more"),
        };
    };
    let process = match pid {
        0 => format!("process {} of another container", card.pid),
        pid => format!("process {pid}"),
    };
    let pod = card.pod.map(|pod| format!(" in Pod {pod}"));
    let (pod, version, since) = (pod.unwrap_or_default(), card.version, card.since);
    format!("{process}{pod}, version {version}, since {since}")
        .escape_debug()
        .to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_with_further_fields_is_read_and_its_text_stays_on_one_line() {
        let card = br#"{"pid":1,"version":"9\n","pod":"a","since":"noon","later":true}"#;
        assert_eq!(
            describe(0, card),
            r"process 1 of another container in Pod a, version 9\n, since noon"
        );
        assert_eq!(describe(7, b"{"), "process 7, which does not say more");
    }
}
