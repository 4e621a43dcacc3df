//! What differs between clusters.

/// How kube-proxy programs a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Iptables,
    Nftables,
}

/// The CNI plugin that gives a Pod its interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plugin {
    Ptp,
    Bridge,
}

/// The shape of a cluster. The default is the one that starts soonest.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub mode: Mode,
    pub nodes: u8,
    pub dual_stack: bool,
    pub plugin: Plugin,
    /// Whether the plugin's `ipMasq` masquerades Pods. Otherwise one rule on each node does.
    pub ip_masq: bool,
    /// Whether Pods of different nodes talk over VXLAN, and so have a smaller MTU.
    pub overlay: bool,
    /// Adds what workloads find in a real cluster: the Service `kube-dns` with the
    /// [partner's](super::Partner) names, the nodes' `podCIDRs`, and [`TOOLS_IMAGE`](super::TOOLS_IMAGE).
    pub furnished: bool,
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            mode: Mode::Nftables,
            nodes: 2,
            dual_stack: false,
            plugin: Plugin::Ptp,
            ip_masq: false,
            overlay: false,
            furnished: false,
        }
    }
}

impl Layout {
    /// Of an IPv4 value and an IPv6 one, those that the cluster uses.
    pub fn in_use<T>(&self, both: [T; 2]) -> Vec<T> {
        let count = 1 + usize::from(self.dual_stack);
        both.into_iter().take(count).collect()
    }

    pub fn pod_mtu(&self) -> u32 {
        if self.overlay { 1450 } else { 1500 }
    }
}
