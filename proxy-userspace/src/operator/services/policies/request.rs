//! What a policy asks for.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use ipnet::IpNet;

use super::targets;
use crate::{
    model::{ServiceName, capture::To},
    operator::{
        Context,
        api::{AnyPolicy, ClusterEgressPolicy, EgressPolicy, NotReady},
        names,
        services::request::Revision,
    },
};

/// The most networks that the CIDRs of a policy may come to, once their exceptions are cut out.
const MAX_NETWORKS: usize = 4096;

#[derive(Clone)]
pub enum Resource {
    Namespaced(Arc<EgressPolicy>),
    Cluster(Arc<ClusterEgressPolicy>),
}

pub struct Declared {
    pub resource: Resource,
    pub request: Arc<Request>,
}

/// One generation of a policy.
pub struct Request {
    /// As in the config: `NAMESPACE/policy/NAME`, or `cluster.policy/NAME`.
    pub key: ServiceName,
    pub revision: Revision,
    pub wish: Result<Wish, NotReady>,
}

pub struct Wish {
    /// The entries of `to`, each with the networks that its exceptions leave of it.
    pub to: Vec<(To, Vec<IpNet>)>,
    pub source_address: Option<IpAddr>,
}

impl Resource {
    /// Those that are not being deleted, and the oldest first.
    pub fn all(context: &Context) -> Vec<Self> {
        let cluster = context
            .cluster_policies
            .all()
            .into_iter()
            .map(Self::Cluster);
        let namespaced = context.policies.all().into_iter().map(Self::Namespaced);
        let mut all = Vec::from_iter(cluster.chain(namespaced));
        all.retain(|resource| resource.view().metadata.deletion_timestamp.is_none());
        all.sort_by_cached_key(|resource| resource.view().metadata.creation_timestamp.clone());
        all
    }

    pub fn view(&self) -> AnyPolicy<'_> {
        match self {
            Self::Namespaced(policy) => AnyPolicy::from(&**policy),
            Self::Cluster(policy) => AnyPolicy::from(&**policy),
        }
    }

    pub fn revision(&self) -> Revision {
        let metadata = self.view().metadata;
        let uid = metadata.uid.clone().unwrap_or_default();
        (uid, metadata.generation.unwrap_or_default())
    }
}

/// `parsed` keeps each request from one reconcile to the next.
pub fn declared(
    resources: Vec<Resource>,
    parsed: &mut HashMap<Revision, Arc<Request>>,
) -> Vec<Declared> {
    let mut before = std::mem::take(parsed);
    let read = |resource: Resource| {
        let revision = resource.revision();
        let request = match before.remove(&revision) {
            Some(kept) => kept,
            None => Arc::new(Request {
                key: key(resource.view())?,
                revision: revision.clone(),
                wish: wish(resource.view()).map_err(|why| NotReady::new("Invalid", why)),
            }),
        };
        parsed.insert(revision, request.clone());
        Some(Declared { resource, request })
    };
    resources.into_iter().filter_map(read).collect()
}

/// No EgressService has such a key, since a namespace has no dot and a name no slash. One that is
/// too long ends in a digest.
fn key(policy: AnyPolicy<'_>) -> Option<ServiceName> {
    let name = policy.metadata.name.as_ref()?;
    let key = match &policy.metadata.namespace {
        Some(namespace) => format!("{namespace}/policy/{name}"),
        None => format!("cluster.policy/{name}"),
    };
    let shortened = |_| ServiceName::new(&format!("{key:.110}~{:.16}", names::digest(&key)));
    ServiceName::new(&key).or_else(shortened).ok()
}

fn wish(policy: AnyPolicy<'_>) -> Result<Wish, String> {
    let spec = policy.spec;
    (spec.pod_selector.check()).map_err(|why| format!("podSelector.{why}"))?;
    if let Some(selector) = policy.namespace_selector {
        (selector.check()).map_err(|why| format!("namespaceSelector.{why}"))?;
    }
    let (mut entries, mut count) = (Vec::new(), 0);
    for (n, destination) in spec.to.iter().enumerate() {
        let (to, _) = (destination.read()).map_err(|why| format!("to[{n}]: {why}"))?;
        let mut networks = Vec::new();
        if let To::Network { cidr, except } = &to {
            networks = targets::without(*cidr, except);
            // No packet goes to IPv4 written as IPv6, and a gateway would refuse the whole config.
            networks.retain(|network| network.addr() == network.addr().to_canonical());
            count += networks.len();
            if networks.is_empty() {
                return Err(format!("to[{n}]: except leaves nothing of {cidr}"));
            } else if count > MAX_NETWORKS {
                return Err(format!(
                    "to: the exceptions cut it into more than {MAX_NETWORKS} networks; list fewer \
                     or wider ones"
                ));
            }
        }
        entries.push((to, networks));
    }
    let address = |text: &String| {
        let address = text.parse().map(|address: IpAddr| address.to_canonical());
        address.map_err(|_| format!("sourceAddress: {text:?} is no IP address"))
    };
    Ok(Wish {
        to: entries,
        source_address: spec.source_address.as_ref().map(address).transpose()?,
    })
}
