//! What the kernel says about a namespace, asked without Outfall's help.

use std::{collections::BTreeSet, io};

use nix::net::if_::if_nametoindex;

use super::Netns;

const BPF_PROG_QUERY: libc::c_int = 16;
const BPF_TCX_INGRESS: u32 = 46;
const BPF_TCX_EGRESS: u32 = 47;

/// The `query` member of `union bpf_attr`. The kernel writes to the tail as well.
#[repr(C)]
#[derive(Default)]
struct ProgramQuery {
    interface: u32,
    attach_type: u32,
    flags: [u32; 2],
    ids: u64,
    count: u32,
    tail: [u32; 9],
}

impl Netns {
    /// One line for each program or filter at the TC hooks of an interface, by TCX or clsact.
    pub fn tc_attachments(&self, interface: &str) -> Vec<String> {
        let mut found = Vec::new();
        for (hook, attach_type) in [("ingress", BPF_TCX_INGRESS), ("egress", BPF_TCX_EGRESS)] {
            let programs = self.run(|| count_tcx_programs(interface, attach_type));
            found.extend((0..programs).map(|_| format!("{hook}: TCX program")));
            let filters = self.exec(&format!("tc filter show dev {interface} {hook}"));
            let filters = filters.lines().filter(|line| line.contains(" handle "));
            found.extend(filters.map(|line| format!("{hook}: {}", line.trim())));
        }
        found
    }

    /// Links, addresses, TC filters, rules and routes, as lines that a change would show in.
    pub fn network_state(&self) -> Vec<String> {
        let links = self.exec("ip -brief link");
        let names = links
            .lines()
            .filter_map(|line| line.split([' ', '@']).next());
        let filters = names.flat_map(|name| {
            let attached = self.tc_attachments(name).into_iter();
            // The rest of a line has the handle and the program's id, which a successor changes.
            attached.map(move |line| {
                format!("{name} {}", line.split(" handle ").next().unwrap_or(&line))
            })
        });
        let mut state: Vec<String> = filters.collect();
        for command in [
            "ip -brief link",
            "ip -brief address",
            "ip -4 -details rule",
            "ip -6 -details rule",
            "ip -4 route show table all",
            "ip -6 route show table all",
        ] {
            state.extend(self.exec(command).lines().map(String::from));
        }
        state
    }

    /// The peers' ports of the connections to a local port that are in TIME_WAIT here.
    pub fn peers_in_time_wait(&self, local_port: u16) -> BTreeSet<u16> {
        const TIME_WAIT: &str = "06";
        let port = |address: &str| u16::from_str_radix(address.rsplit_once(':')?.1, 16).ok();
        let table = self.proc_net("tcp") + &self.proc_net("tcp6");
        let waiting =
            table.lines().filter_map(
                |line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                    [_, local, peer, TIME_WAIT, ..] if port(local) == Some(local_port) => {
                        port(peer)
                    }
                    _ => None,
                },
            );
        waiting.collect()
    }
}

fn count_tcx_programs(interface: &str, attach_type: u32) -> u32 {
    let interface = if_nametoindex(interface).expect("the interface exists");
    let mut query = ProgramQuery {
        interface,
        attach_type,
        ..ProgramQuery::default()
    };
    // SAFETY: the kernel reads and writes `query` within the size given, and `ids` is null.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            BPF_PROG_QUERY,
            &raw mut query,
            size_of::<ProgramQuery>(),
        )
    };
    match (result, io::Error::last_os_error()) {
        (0, _) => query.count,
        // A kernel from before TCX.
        (_, error) if error.raw_os_error() == Some(libc::EINVAL) => 0,
        (_, error) => panic!("cannot list TCX programs: {error}"),
    }
}
