//! Byte streams that follow from a seed, so that the far end can verify each byte.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, TcpStream, UdpSocket},
    thread,
    time::Duration,
};

use nix::sys::socket::{setsockopt, sockopt::TcpRepair};
use socket2::SockRef;

const BLOCK: usize = 64 * 1024;

pub fn seeded_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn blocks(seed: u64, length: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut seeds = fastrand::Rng::with_seed(seed);
    (0..length)
        .step_by(BLOCK)
        .map(move |offset| seeded_bytes(seeds.u64(..), BLOCK.min(length - offset)))
}

pub(super) fn compare(received: &[u8], expected: &[u8]) -> io::Result<()> {
    if received == expected {
        Ok(())
    } else {
        Err(io::Error::new(
            ErrorKind::InvalidData,
            "the bytes differ from those sent",
        ))
    }
}

/// Sends a few bytes from one end of a connection, and verifies them at the other.
#[track_caller]
pub fn talk(from: &TcpStream, to: &TcpStream) {
    from.send_seeded(1, 10).expect("the connection is open");
    to.expect_seeded(1, 10).expect("the connection works");
}

/// Sends one datagram to an echo server and verifies the answer.
pub fn echo_datagram(socket: &UdpSocket, seed: u64, length: usize) -> io::Result<()> {
    socket.send(&seeded_bytes(seed, length))?;
    expect_datagram(socket, seed, length)
}

/// Verifies that the next datagram holds these [`seeded_bytes`].
pub fn expect_datagram(socket: &UdpSocket, seed: u64, length: usize) -> io::Result<()> {
    let mut datagram = vec![0; length + 1];
    let received = socket.recv(&mut datagram)?;
    compare(&datagram[..received], &seeded_bytes(seed, length))
}

/// What scenarios do with a connection.
pub trait Conversation {
    fn send_seeded(&self, seed: u64, length: usize) -> io::Result<()>;
    /// Reads what [`Conversation::send_seeded`] sent, and verifies it.
    fn expect_seeded(&self, seed: u64, length: usize) -> io::Result<()>;
    /// Sends bytes to an echo server, and verifies that they come back.
    fn echo(&self, seed: u64, length: usize) -> io::Result<()>;
    /// Waits for the peer's FIN, with no byte before it.
    fn expect_end(&self) -> io::Result<()>;
    /// Sends a FIN and waits for the peer's.
    fn finish(&self) -> io::Result<()>;
    /// Closes with a RST.
    fn reset(self);
    /// Closes and tells nobody, as when a machine loses power.
    fn vanish(self);
}

impl Conversation for TcpStream {
    fn send_seeded(mut self: &Self, seed: u64, length: usize) -> io::Result<()> {
        blocks(seed, length).try_for_each(|block| self.write_all(&block))
    }

    fn expect_seeded(mut self: &Self, seed: u64, length: usize) -> io::Result<()> {
        blocks(seed, length).try_for_each(|expected| {
            let mut received = vec![0; expected.len()];
            self.read_exact(&mut received)?;
            compare(&received, &expected)
        })
    }

    fn echo(&self, seed: u64, length: usize) -> io::Result<()> {
        if length <= BLOCK {
            // The sockets' buffers hold this much, so the send cannot wait for the read.
            self.send_seeded(seed, length)?;
            return self.expect_seeded(seed, length);
        }
        thread::scope(|scope| {
            let sending = scope.spawn(|| self.send_seeded(seed, length));
            self.expect_seeded(seed, length)
                .and(sending.join().expect("the sender"))
        })
    }

    fn expect_end(mut self: &Self) -> io::Result<()> {
        let mut extra = [0];
        let length = self.read(&mut extra)?;
        compare(&extra[..length], &[])
    }

    fn finish(&self) -> io::Result<()> {
        self.shutdown(Shutdown::Write)?;
        self.expect_end()
    }

    fn reset(self) {
        SockRef::from(&self)
            .set_linger(Some(Duration::ZERO))
            .expect("set SO_LINGER");
    }

    fn vanish(self) {
        setsockopt(&self, TcpRepair, &1).expect("set TCP_REPAIR");
    }
}
