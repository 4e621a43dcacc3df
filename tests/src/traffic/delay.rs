//! A host that is far away. Many kernels lack netem, so a thread holds the packets.

use std::{
    collections::VecDeque,
    io::Read,
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use socket2::{Domain, Protocol, SockAddr, Socket, Type};

use crate::Host;

const TTL_OFFSET: usize = 8;
/// The TTL that marks a packet which has done its waiting.
const WAITED: u8 = 1;

/// Once it is dropped, the host receives no IPv4 packet.
pub struct Delay {
    _running: Arc<()>,
}

impl Host {
    /// Makes every IPv4 packet for its first address arrive this much later.
    #[must_use = "dropping a delay cuts the host off"]
    pub fn delay_arrivals(&self, by: Duration) -> Delay {
        // A captured packet goes in again as it is, so its checksum must be complete.
        self.link().finish_packets_for_host();
        self.nft(&format!(
            "table ip delay {{ chain arrivals {{
                type filter hook prerouting priority raw; ip ttl != {WAITED} drop
            }}; }}"
        ));
        let open = |domain, kind, protocol: i32| {
            self.run(|| Socket::new(domain, kind, Some(Protocol::from(protocol))))
                .expect("open a raw socket")
        };
        let ipv4 = (libc::ETH_P_IP as u16).to_be();
        let capture = open(Domain::PACKET, Type::DGRAM, ipv4.into());
        let deliver = open(Domain::IPV4, Type::RAW, libc::IPPROTO_RAW);
        capture
            .set_read_timeout(Some(Duration::from_millis(5)))
            .expect("set a time-out");
        let (running, own) = (Arc::new(()), self.at(0).into());
        let watched = Arc::downgrade(&running);
        thread::spawn(move || pass_on(&capture, by, &deliver, &own, &watched));
        Delay { _running: running }
    }
}

fn pass_on(
    mut capture: &Socket,
    by: Duration,
    deliver: &Socket,
    to: &SockAddr,
    running: &Weak<()>,
) {
    let (mut waiting, mut buffer) = (VecDeque::new(), [0; 2048]);
    while running.strong_count() > 0 {
        if let Ok(length) = capture.read(&mut buffer)
            && buffer[TTL_OFFSET] != WAITED
        {
            // The kernel corrects the header's checksum.
            buffer[TTL_OFFSET] = WAITED;
            waiting.push_back((Instant::now(), buffer[..length].to_vec()));
        }
        while let Some((_, packet)) = waiting.pop_front_if(|(since, _)| since.elapsed() >= by) {
            deliver.send_to(&packet, to).expect("deliver a packet");
        }
    }
}
