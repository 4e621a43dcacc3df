//! Someone else's filter at the ingress of `eth0`.

use std::io::Read;

use nix::net::if_::if_nametoindex;
use socket2::{Domain, Socket, Type};

use super::program::Program;
use crate::Netns;

/// An eBPF program of two instructions, which gives every packet the same final verdict.
pub struct Foreign(Program);

impl Foreign {
    /// Hands each packet to the stack, past all later filters.
    pub fn accepting() -> Self {
        Self(Program::returning(0))
    }

    pub fn dropping() -> Self {
        Self(Program::returning(2))
    }

    /// Goes ahead of all that is there.
    pub fn attach_by_tcx(&self, host: &Netns) {
        host.run(|| self.0.attach_first(eth0()))
            .expect("attach by TCX, which needs Linux 6.6");
    }

    /// Goes ahead of all that has the same priority. The qdisc must be there.
    pub fn attach_by_clsact(&self, host: &Netns, priority: u16) {
        // `tc` takes a program only from a file, so this speaks netlink.
        const INGRESS: u32 = 0xffff_fff2;
        const KIND: u16 = 1;
        const OPTIONS: u16 = 2;
        const BPF_FD: u16 = 6;
        const BPF_FLAGS: u16 = 8;
        const DIRECT_ACTION: u32 = 1;
        let info = u32::from(priority) << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
        let options = [
            attribute(BPF_FD, &self.0.descriptor().to_ne_bytes()),
            attribute(BPF_FLAGS, &DIRECT_ACTION.to_ne_bytes()),
        ];
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
        let header = [0, host.run(eth0), 0, INGRESS, info].map(u32::to_ne_bytes);
        let rest = [
            &libc::RTM_NEWTFILTER.to_ne_bytes()[..],
            &flags.to_ne_bytes(),
            &[0; 8],
            header.as_flattened(),
            &attribute(KIND, b"bpf\0"),
            &attribute(OPTIONS, &options.concat()),
        ]
        .concat();
        let message = [&(rest.len() as u32 + 4).to_ne_bytes(), &rest[..]].concat();

        let socket = host.run(|| Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, None));
        let mut socket = socket.expect("open a netlink socket");
        socket.send(&message).expect("ask for a filter");
        let mut answer = [0; 20];
        socket.read_exact(&mut answer).expect("read the answer");
        let [.., a, b, c, d] = answer;
        assert_eq!(i32::from_ne_bytes([a, b, c, d]), 0, "attach by clsact");
    }
}

fn eth0() -> u32 {
    if_nametoindex("eth0").expect("an eth0")
}

/// `value` must be whole words.
fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = value.len() as u16 + 4;
    [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat()
}
