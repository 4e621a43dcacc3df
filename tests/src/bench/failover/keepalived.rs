//! The peer, at its best: keepalived moves the address, conntrackd copies the flows straight into
//! the standby's kernel, and nftables translates.
//!
//! Both members have the highest priority that a backup may have, since VRRP makes a lower one wait
//! longer. A planned move lowers the owner's, so the standby takes the address while it is still served.

use std::{fs, net::IpAddr, thread};

use tempfile::TempDir;

use super::stalls::Contestant;
use crate::{Host, Process, Signal, eventually, eventually_some, floating::Group};

/// Holding 1, it lowers a member's priority by as much.
const STEP_ASIDE: &str = "step-aside";

pub struct Keepalived([Member; 2]);

struct Member {
    daemons: [Process; 2],
    /// All of their files are here.
    folder: TempDir,
}

impl Contestant for Keepalived {
    fn start(group: &mut Group, _flows: u32) -> Self {
        let pair = Self([0, 1].map(|member| Member::start(group, member)));
        pair.settled(group, 0);
        pair
    }

    fn settled(&self, group: &Group, flows: u64) -> usize {
        let owner = eventually_some("there is one owner", || {
            let mut daemons = self.0.iter().flat_map(|member| &member.daemons);
            assert!(daemons.all(Process::is_running), "a daemon has exited");
            let [first, second] = [0, 1].map(|member| self.is_owner(group, member));
            (first != second).then_some(usize::from(second))
        });
        for member in &self.0 {
            member.step_aside(false);
        }
        let standby = &group.members[1 - owner];
        eventually("the standby has every flow", || {
            let count = standby.sysctl("netfilter/nf_conntrack_count");
            count.parse::<u64>().expect("a count") >= flows
        });
        owner
    }

    fn is_owner(&self, group: &Group, member: usize) -> bool {
        let addresses = group.members[member].ip("address show dev eth0");
        addresses.contains(&format!(" {}/", group.addresses[0]))
    }

    fn begin_move(&self, _: &Group, owner: usize) {
        self.0[owner].step_aside(true);
    }

    fn kill(&self, _: &Group, member: usize) {
        for daemon in &self.0[member].daemons {
            daemon.signal(Signal::SIGKILL);
        }
    }
}

impl Member {
    fn start(group: &Group, member: usize) -> Self {
        let (host, peer) = (&group.members[member], group.members[1 - member].address());
        translate(host, group.addresses[0], group.lab.target.address());
        let folder = TempDir::with_prefix("outfall-keepalived-").expect("make a directory");
        let files = folder.path().display().to_string();
        let write = |name: &str, text: String| {
            let path = folder.path().join(name);
            fs::write(&path, text).expect("write a file");
            path
        };
        write(STEP_ASIDE, "0".into());

        let mut conntrackd = host.command("conntrackd");
        let config = conntrackd_config(&files, host.address(), peer);
        conntrackd.arg("-C").arg(write("conntrackd.conf", config));
        let conntrackd = Process::spawn(conntrackd);
        eventually("conntrackd has started", || {
            assert!(conntrackd.is_running(), "{}", conntrackd.stderr());
            folder.path().join("conntrackd.sock").exists()
        });

        // It forks. In a process namespace of its own, its child dies with it.
        let mut keepalived = host.command("unshare");
        keepalived
            .args(["--pid", "--kill-child", "--mount-proc", "keepalived"])
            .args(["--vrrp", "--dont-fork", "--log-console", "--no-syslog"])
            .arg(format!("--pid={files}/parent.pid"))
            .arg(format!("--vrrp_pid={files}/vrrp.pid"))
            .arg("--use-file")
            .arg(write("keepalived.conf", keepalived_config(&files, group)));
        Self {
            daemons: [Process::spawn(keepalived), conntrackd],
            folder,
        }
    }

    fn step_aside(&self, is_wanted: bool) {
        let path = self.folder.path().join(STEP_ASIDE);
        fs::write(path, u8::from(is_wanted).to_string()).expect("write a file");
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if thread::panicking() {
            for daemon in &self.daemons {
                eprintln!("{}{}", daemon.stdout(), daemon.stderr());
            }
        }
    }
}

/// Each port of the floating address leads to the same port of the target.
fn translate(host: &Host, floating: IpAddr, target: IpAddr) {
    host.set_sysctl("ipv4/ip_forward", "1");
    // The last chain keeps the host's own stack from resetting a connection that it does not know.
    host.nft(&format!(
        "table ip gateway {{
            chain prerouting {{ type nat hook prerouting priority dstnat; ip saddr != {target} ip daddr {floating} dnat to {target}; }}
            chain postrouting {{ type nat hook postrouting priority srcnat; ct status dnat snat to {floating}; }}
            chain input {{ type filter hook input priority filter; ip daddr {floating} drop; }}
        }}"
    ));
    host.set_sysctl("netfilter/nf_conntrack_tcp_be_liberal", "1");
    host.set_sysctl("netfilter/nf_conntrack_udp_timeout", "3600");
}

fn keepalived_config(files: &str, group: &Group) -> String {
    let (address, interval) = (group.addresses[0], group.interval.as_secs_f64());
    format!(
        "global_defs {{
            vrrp_version 3
            vrrp_rt_priority 99
        }}
        track_file step_aside {{
            file {files}/{STEP_ASIDE}
            weight -1
        }}
        vrrp_instance gateway {{
            state BACKUP
            interface eth0
            virtual_router_id 1
            priority 254
            advert_int {interval}
            virtual_ipaddress {{
                {address}/32
            }}
            track_file {{
                step_aside
            }}
        }}\n"
    )
}

/// The buffers are large enough to lose nothing while a table is filled.
fn conntrackd_config(files: &str, own: IpAddr, peer: IpAddr) -> String {
    format!(
        "Sync {{
            Mode FTFW {{
                DisableExternalCache yes
            }}
            UDP {{
                IPv4_address {own}
                IPv4_Destination_Address {peer}
                Port 3780
                Interface eth0
                SndSocketBuffer 16777216
                RcvSocketBuffer 16777216
                Checksum yes
            }}
        }}
        General {{
            Systemd no
            HashSize 131072
            HashLimit 524288
            LockFile {files}/conntrackd.lock
            UNIX {{
                Path {files}/conntrackd.sock
            }}
            NetlinkBufferSize 67108864
            NetlinkBufferSizeMaxGrowth 268435456
            Filter From Userspace {{
                Address Ignore {{
                    IPv4_address {own}
                    IPv4_address {peer}
                }}
            }}
        }}\n"
    )
}
