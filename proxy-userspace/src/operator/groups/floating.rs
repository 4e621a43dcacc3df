//! What a group's floating addresses mean to its roll and its status, by what the owner reports.

use std::{net::IpAddr, sync::Arc};

use k8s_openapi::api::core::v1::Pod;

use super::roll::Duty;
use crate::{
    model::floating::FloatingStatus,
    operator::api::{FloatingAddress, NotReady},
};

fn is_at(pod: &Pod, member: Option<IpAddr>) -> bool {
    let mut entries = pod
        .status
        .iter()
        .flat_map(|status| &status.pod_ips)
        .flatten();
    member.is_some_and(|member| entries.any(|entry| entry.ip.parse() == Ok(member)))
}

pub fn is_owner(pod: &Pod, said: &FloatingStatus) -> bool {
    is_at(pod, said.owner)
}

pub fn duty(pod: &Pod, said: &FloatingStatus) -> Duty {
    match (is_owner(pod, said), said.in_sync) {
        (true, true) => Duty::Owner,
        (true, false) => Duty::SoleOwner,
        (false, _) if is_at(pod, said.standby) => Duty::Standby,
        (false, _) => Duty::None,
    }
}

/// Where each of the `configured` addresses is.
pub fn addresses(
    configured: &[IpAddr],
    said: &FloatingStatus,
    pods: &[Arc<Pod>],
) -> Vec<FloatingAddress> {
    let owner = pods.iter().find(|pod| is_owner(pod, said));
    let node = owner.and_then(|pod| pod.spec.as_ref()?.node_name.clone());
    let place = |address: &IpAddr| FloatingAddress {
        address: address.to_string(),
        node: node.clone().filter(|_| said.addresses.contains(address)),
    };
    configured.iter().map(place).collect()
}

/// Why the `configured` addresses carry no traffic.
pub fn outage(configured: &[IpAddr], said: &FloatingStatus) -> Option<NotReady> {
    let what = match said.owner {
        _ if configured.is_empty() => return None,
        None => "no proxy owns the addresses".into(),
        Some(owner) if !said.announced => format!("{owner} has not announced the addresses"),
        Some(_) => return None,
    };
    Some(NotReady::new("NoOwner", explained(what, said)))
}

/// What is still missing in a group with so many `ready` proxies, which asks for these addresses.
pub fn shortfall(wanted: &[IpAddr], said: &FloatingStatus, ready: i32) -> Option<NotReady> {
    if let Some(address) = (wanted.iter()).find(|address| !said.addresses.contains(address)) {
        let why = format!("the proxies have yet to take {address}");
        return Some(NotReady::new("Progressing", why));
    }
    (!wanted.is_empty() && ready > 1 && !said.in_sync).then(|| {
        let what = "no standby has a copy of the owner's connections";
        NotReady::new("NoStandby", explained(what.into(), said))
    })
}

fn explained(what: String, said: &FloatingStatus) -> String {
    match &said.problem {
        Some(problem) => format!("{what}: {problem}"),
        None => what,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn pods() -> Vec<Arc<Pod>> {
        let pod = |number: u8| {
            let ips =
                json!([{"ip": format!("fd00::{number}")}, {"ip": format!("10.0.0.{number}")}]);
            let spec = json!({"nodeName": format!("n{number}"), "containers": []});
            Arc::new(from_value(json!({"spec": spec, "status": {"podIPs": ips}})).unwrap())
        };
        (1..=3).map(pod).collect()
    }

    /// What the owner of a settled group says, with `changes` over it.
    fn said(changes: Value) -> FloatingStatus {
        let mut said = json!({
            "addresses": ["10.0.0.50"], "owner": "10.0.0.2", "standby": "10.0.0.3",
            "inSync": true, "announced": true,
        });
        for (key, value) in changes.as_object().unwrap() {
            said[key] = value.clone();
        }
        from_value(said).unwrap()
    }

    #[test]
    fn the_owner_s_report_gives_each_pod_its_duty_and_each_address_its_node() {
        let duties = |changes: Value| {
            Vec::from_iter(pods().iter().map(|pod| duty(pod, &said(changes.clone()))))
        };
        assert_eq!(duties(json!({})), [Duty::None, Duty::Owner, Duty::Standby]);
        assert_eq!(duties(json!({"inSync": false}))[1], Duty::SoleOwner);

        let configured = [[10, 0, 0, 50].into(), [10, 0, 0, 51].into()];
        let places = json!(addresses(&configured, &said(json!({})), &pods()));
        let expected = json!([{"address": "10.0.0.50", "node": "n2"}, {"address": "10.0.0.51"}]);
        assert_eq!(places, expected);
    }

    #[test]
    fn a_group_is_ready_with_an_announced_owner_and_a_standby_if_it_can_have_one() {
        let wanted = [[10, 0, 0, 50].into()];
        for (changes, ready, reason) in [
            (json!({}), 3, None),
            (json!({"owner": null}), 3, Some("NoOwner")),
            (json!({"announced": false}), 3, Some("NoOwner")),
            (json!({"addresses": ["10.0.0.51"]}), 3, Some("Progressing")),
            (json!({"inSync": false}), 2, Some("NoStandby")),
            (json!({"inSync": false}), 1, None),
        ] {
            let said = said(changes);
            let why = outage(&wanted, &said).or(shortfall(&wanted, &said, ready));
            assert_eq!(why.map(|why| why.reason), reason, "{said:?}");
        }
        let unfit = said(json!({"owner": null, "problem": "eth1 is down"}));
        let message = outage(&wanted, &unfit).unwrap().message;
        assert_eq!(message, "no proxy owns the addresses: eth1 is down");
        let plain = FloatingStatus::default();
        assert_eq!(outage(&[], &plain).or(shortfall(&[], &plain, 3)), None);
    }
}
