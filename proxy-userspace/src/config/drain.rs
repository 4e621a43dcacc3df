//! The keys under `drain`.

use hyper::Uri;

use super::{Fault, addresses, cursor::Cursor, values};
use crate::model::settings::{Config, DrainSettings};

pub(super) fn settings(value: &Cursor<'_>) -> Result<DrainSettings, Fault> {
    let fields = value.fields(&[
        "deadline",
        "quietPeriod",
        "giveUpAfter",
        "closeIdleAfter",
        "witnesses",
    ])?;
    let default = DrainSettings::default();
    let time = |key| fields.read(key, values::duration);
    Ok(DrainSettings {
        deadline: fields
            .read("deadline", values::positive_duration)?
            .unwrap_or(default.deadline),
        quiet_period: time("quietPeriod")?.unwrap_or(default.quiet_period),
        give_up_after: time("giveUpAfter")?.unwrap_or(default.give_up_after),
        close_idle_after: fields
            .read("closeIdleAfter", values::duration_or_never)?
            .flatten(),
        witnesses: match fields.optional("witnesses")? {
            Some(list) => witnesses(&list)?.into(),
            None => default.witnesses,
        },
    })
}

fn witnesses(list: &Cursor<'_>) -> Result<Vec<Uri>, Fault> {
    let items = list.items()?;
    let (count, most) = (items.len(), DrainSettings::MAX_WITNESSES);
    if count > most {
        return Err(list.fault(
            format!("{count} witnesses are over the limit of {most}"),
            "remove the list and rely on quietPeriod; in Kubernetes no list is needed",
        ));
    }
    let mut urls = Vec::new();
    for item in items {
        let url = item.read(addresses::witness)?;
        if urls.contains(&url) {
            // More likely than not, it stands where another node's was meant to.
            return Err(item.fault(
                format!("{url} is listed twice"),
                "list each node's witness once",
            ));
        }
        urls.push(url);
    }
    Ok(urls)
}

/// Each listed witness probes each Service, which must stay within what a drain can send.
pub(super) fn check_cost(value: &Cursor<'_>, config: &Config) -> Result<(), Fault> {
    let checked = config
        .services
        .iter()
        .flat_map(|it| &it.health_check)
        .count();
    let (witnesses, most) = (config.drain.witnesses.len(), DrainSettings::MAX_WITNESSED);
    match value.any_fields()?.optional("witnesses")? {
        Some(list) if witnesses * checked > most => Err(list.fault(
            format!("{witnesses} witnesses times {checked} Services with a healthCheck are over the limit of {most}"),
            "split the Services among several gateways",
        )),
        _ => Ok(()),
    }
}
