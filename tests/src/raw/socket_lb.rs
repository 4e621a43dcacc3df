//! A ClusterIP that is translated in `connect`, by the hook that Cilium uses.

use std::{
    fs::{self, File},
    net::IpAddr,
    path::{Path, PathBuf},
};

use super::program::Program;
use crate::Proxy;

/// A cgroup of its own, below the gateway's, with the gateway in it. Dropping it moves that back.
pub struct SocketLb {
    cgroup: PathBuf,
    pid: String,
}

impl SocketLb {
    pub fn new(proxy: &Proxy, cluster_ip: IpAddr, backend: IpAddr) -> Self {
        let (IpAddr::V4(cluster_ip), IpAddr::V4(backend)) = (cluster_ip, backend) else {
            panic!("the hook is for IPv4");
        };
        let pid = proxy.process().id().to_string();
        let read = |path: &str| fs::read_to_string(path).expect("read /proc");
        let (mounts, own) = (read("/proc/mounts"), read(&format!("/proc/{pid}/cgroup")));
        let mount = mounts.lines().find(|line| line.contains(" cgroup2 "));
        let root = mount.and_then(|line| line.split(' ').nth(1));
        let own = own.lines().find_map(|line| line.strip_prefix("0::/"));
        let (root, own) = root.zip(own).expect("this test needs cgroup2 mounted");
        let cgroup = Path::new(root).join(own).join(format!("outfall-lab-{pid}"));
        fs::create_dir(&cgroup).expect("make a cgroup");
        let this = Self { cgroup, pid };
        let folder = File::open(&this.cgroup).expect("open the cgroup");
        Program::rewrite_connect(&folder, cluster_ip, backend);
        fs::write(this.cgroup.join("cgroup.procs"), &this.pid).expect("move the gateway");
        this
    }
}

impl Drop for SocketLb {
    fn drop(&mut self) {
        let _ = fs::write(self.cgroup.join("../cgroup.procs"), &self.pid);
        let _ = fs::remove_dir(&self.cgroup);
    }
}
