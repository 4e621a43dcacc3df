//! The EndpointSlices of the ClusterIP Services that lead to floating addresses.
//!
//! Such a Service has no selector, so Kubernetes writes none for it. Nor does Kubernetes remove
//! those that it wrote while there was a selector, and it even copies the old Endpoints into more.
//! The operator's slices follow from the Service alone. When it changes from one kind of endpoint
//! to the other, the old slices go only once the new ones exist, so it never has none.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use k8s_openapi::api::core::v1::{Endpoints, Service};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::{objects::Route, snapshot::Snapshot, writes::Write};
use crate::operator::{
    Context,
    cache::{Error, is_ours},
    external,
    names::{MANAGER, SLICE_MANAGER, SLICE_SERVICE},
};

pub const FAMILIES: [&str; 2] = ["IPv4", "IPv6"];

fn family(address: &IpAddr) -> &'static str {
    FAMILIES[usize::from(address.is_ipv6())]
}

pub fn families(addresses: &[IpAddr]) -> Vec<&'static str> {
    let is_used = |name: &&str| addresses.iter().any(|address| family(address) == *name);
    FAMILIES.into_iter().filter(is_used).collect()
}

fn name(service: &str, family: &str) -> String {
    format!("{service}-{}", family.to_lowercase())
}

/// How messages name a Service's slice of one family.
pub fn title(service: &str, family: &str) -> String {
    format!("EndpointSlice {}", name(service, family))
}

pub fn slice(service: &Service, address_type: &str) -> Value {
    let mut addresses = Route::of(service).floating_addresses;
    addresses.retain(|address| family(address) == address_type);
    let endpoint = |address| json!({"addresses": [address], "conditions": {"ready": true}});
    let ports = external::ports(service).map(
        |port| json!({"name": port.name, "protocol": port.protocol, "port": port.target_port}),
    );
    json!({
        "metadata": {
            "name": name(&service.name_any(), address_type),
            "namespace": service.namespace(),
            "labels": {SLICE_SERVICE: service.name_any(), SLICE_MANAGER: MANAGER},
            "ownerReferences": [service.owner_ref(&())],
        },
        "addressType": address_type,
        "endpoints": Vec::from_iter(addresses.into_iter().map(endpoint)),
        "ports": Vec::from_iter(ports),
    })
}

pub fn writes(context: &Arc<Context>, snapshot: &Snapshot) -> Vec<Write> {
    let mut own = by_service(context.slices.all());
    let mut selected = by_service(context.selected_slices.all());
    let mut writes = Vec::new();
    for service in (snapshot.declared.iter()).flat_map(|declared| &declared.cluster_service) {
        let service_name = service.name_any();
        let Some(route) = snapshot.routes.get(&service_name) else {
            continue;
        };
        let families = families(&route.floating_addresses);
        let mut spare = own.remove(&service_name).unwrap_or_default();
        let selected = selected.remove(&service_name).unwrap_or_default();
        let mut has_new_slices = !(families.is_empty() && selected.is_empty());
        for &family in &families {
            let wanted = name(&service_name, family);
            let live = spare
                .extract_if(.., |slice| slice.name_any() == wanted)
                .next();
            has_new_slices &= live.is_some();
            let version = live.and_then(|live| live.resource_version());
            let (context, source) = (context.clone(), service.clone());
            let work = async move {
                context
                    .slices
                    .apply(&slice(&source, family))
                    .await
                    .map(drop)
            };
            let (title, wanted) = (title(&service_name, family), service.resource_version());
            writes.push(Write::new(title, version.as_deref(), wanted, work));
        }
        if !has_new_slices {
            continue;
        }
        for slice in spare.into_iter().filter(|slice| is_ours(&**slice)) {
            let (context, doomed) = (context.clone(), slice.clone());
            let work = async move { context.slices.delete(&doomed).await };
            writes.push(deletion(&*slice, work));
        }
        for slice in selected.into_iter().filter(|_| !families.is_empty()) {
            let (context, doomed, name) = (context.clone(), slice.clone(), service_name.clone());
            writes.push(deletion(&*slice, async move {
                let home = &context.settings.namespace;
                context.kube.delete::<Endpoints>(home, &name).await?;
                context.selected_slices.delete(&doomed).await
            }));
        }
    }
    writes
}

fn deletion(
    slice: &impl Resource,
    work: impl Future<Output = Result<(), Error>> + Send + 'static,
) -> Write {
    let title = format!("EndpointSlice {}", slice.name_any());
    Write::new(title, slice.resource_version().as_deref(), (), work)
}

fn by_service<K: Resource>(slices: Vec<Arc<K>>) -> HashMap<String, Vec<Arc<K>>> {
    let mut index = HashMap::<_, Vec<_>>::new();
    for slice in slices {
        if let Some(service) = slice.labels().get(SLICE_SERVICE).cloned() {
            index.entry(service).or_default().push(slice);
        }
    }
    index
}
