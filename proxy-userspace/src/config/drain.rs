//! The keys under `drain`, which the gateway and the API proxy share.

use hyper::Uri;
use serde::Deserialize;

use super::{
    Fault, addresses,
    key::{List, Text},
    values::{duration, duration_or_never, positive_duration},
};
use crate::model::settings::{DrainSettings, Service};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct DrainKeys {
    deadline: Text,
    quiet_period: Text,
    give_up_after: Text,
    close_idle_after: Text,
    witnesses: List,
}

pub(super) fn settings(keys: &DrainKeys) -> Result<DrainSettings, Fault> {
    let default = DrainSettings::default();
    Ok(DrainSettings {
        deadline: keys.deadline.read_or(positive_duration, default.deadline)?,
        quiet_period: keys.quiet_period.read_or(duration, default.quiet_period)?,
        give_up_after: (keys.give_up_after).read_or(duration, default.give_up_after)?,
        close_idle_after: keys.close_idle_after.read_or(duration_or_never, None)?,
        witnesses: witnesses(&keys.witnesses)?.into(),
    })
}

fn witnesses(list: &List) -> Result<Vec<Uri>, Fault> {
    let (count, most) = (list.len(), DrainSettings::MAX_WITNESSES);
    if count > most {
        return Err(list.too_long(
            format!("{count} witnesses are over the limit of {most}"),
            "remove the list and rely on quietPeriod; in Kubernetes no list is needed",
        ));
    }
    let mut urls = Vec::new();
    for item in list.iter() {
        let url = item.parse(addresses::witness)?;
        if urls.contains(&url) {
            // More likely than not, it stands where another node's was meant to.
            let problem = format!("{url} is listed twice");
            return Err(item.fault(problem, "list each node's witness once"));
        }
        urls.push(url);
    }
    Ok(urls)
}

/// Each listed witness probes each Service, which must stay within what a drain can send.
pub(super) fn check_probe_count(keys: &DrainKeys, services: &[Service]) -> Result<(), Fault> {
    let urls = services.iter().flat_map(|service| &service.health_check);
    let (witnesses, checked) = (keys.witnesses.len(), urls.count());
    let most = DrainSettings::MAX_WITNESSED;
    if witnesses * checked > most {
        return Err(keys.witnesses.too_long(
            format!(
                "{witnesses} witnesses times {checked} Services with a healthCheck are over the \
                 limit of {most}"
            ),
            "split the Services among several gateways",
        ));
    }
    Ok(())
}
