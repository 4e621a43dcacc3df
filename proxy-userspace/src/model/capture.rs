//! What the agent asks of the programs in Pods: whose flows are wrapped, and for which group.

use std::{collections::BTreeMap, fmt, net::IpAddr, path::PathBuf, sync::Arc};

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Port, Protocol};

/// The whole desired state of a node. Applying one writes only what differs from the last.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Plan {
    /// By the group's name.
    pub gateways: BTreeMap<String, Gateway>,
    /// No policy captures these, nor the gateways, the DNS servers and link-local or multicast addresses.
    pub exempt: Vec<IpNet>,
    /// Only their answers count for names.
    pub dns_servers: Vec<IpAddr>,
    /// Networks that hold for every Pod of the plan, as the Services do. A Pod's own entry wins a tie.
    pub shared: Vec<Entry>,
    /// By UID. Any other Pod loses its programs.
    pub pods: BTreeMap<String, Pod>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gateway {
    /// Wrapped packets go to the first of their family.
    pub addresses: Vec<IpAddr>,
    pub key: Key,
}

/// A group's key for the tunnel. It is never printed.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key(pub [u8; 16]);

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    /// The file of its network namespace. Its addresses and MTU are read from the interface.
    pub netns: PathBuf,
    pub interface: String,
    /// Pods that the same policies select share these. Of two with the same rank, the earlier wins.
    #[serde(serialize_with = "write_entries", deserialize_with = "read_entries")]
    pub entries: Arc<[Entry]>,
}

fn write_entries<S: Serializer>(entries: &[Entry], to: S) -> Result<S::Ok, S::Error> {
    entries.serialize(to)
}

fn read_entries<'a, D: Deserializer<'a>>(from: D) -> Result<Arc<[Entry]>, D::Error> {
    Vec::deserialize(from).map(Arc::from)
}

/// One entry of a policy's `to`, or one address and port of a Service.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Entry {
    pub to: To,
    /// Empty for all ports and protocols.
    #[serde(default)]
    pub ports: Vec<(Protocol, Port)>,
    pub scope: Scope,
    /// When its resource was made, in seconds since 1970.
    #[serde(default)]
    pub created: u32,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum To {
    Network {
        cidr: IpNet,
        #[serde(default)]
        except: Vec<IpNet>,
    },
    /// In lower case, with no trailing dot.
    Name(String),
    /// Every name under the domain, and not the domain itself.
    Domain(String),
}

/// Where an entry comes from. A later one wins over an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Scope {
    Namespace,
    Cluster,
    /// It alone also holds within [`Plan::exempt`].
    Service,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Action {
    /// Under the policy that has this number in its group.
    Policy { gateway: String, number: u16 },
    Service {
        gateway: String,
        listen_port: Port,
        /// Whether `allowFrom` names the Pod's namespace and labels.
        is_admitted: bool,
    },
    /// There is no proxy to go to, and the Pod is told so at once.
    Refuse,
    /// There may be one in a moment, so the Pod is left to ask again.
    Wait,
}

impl Entry {
    /// Of two entries that cover a flow, the higher wins: by scope, then a name over a network, then
    /// the more specific, then the older. It is never zero.
    pub fn rank(&self) -> u64 {
        let labels = |name: &str| name.split('.').count() as u64;
        let (is_name, specificity) = match &self.to {
            To::Network { cidr, .. } => (0, cidr.prefix_len().into()),
            To::Domain(domain) => (1, labels(domain)),
            To::Name(_) => (1, 255),
        };
        let has_ports = u64::from(!self.ports.is_empty());
        let class = self.scope.rank() | is_name << 41;
        class | specificity << 33 | has_ports << 32 | u64::from(!self.created)
    }
}

impl Scope {
    /// That of [`Plan::exempt`], which is above every policy's.
    pub const EXEMPT_RANK: u64 = 3 << 42;

    const fn rank(self) -> u64 {
        match self {
            Self::Namespace => 1 << 42,
            Self::Cluster => 2 << 42,
            Self::Service => 4 << 42,
        }
    }
}
