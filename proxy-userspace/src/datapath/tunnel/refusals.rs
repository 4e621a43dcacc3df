//! Reads `REFUSALS`.

use std::{collections::HashSet, time::Duration};

use bytemuck::pod_read_unaligned;
use proxy_common::tunnel::Refusal;

use crate::{
    datapath::{
        Error,
        kernel::{self, MapIds, RawMap},
        scan::{Directory, seconds},
    },
    model::status::RefusalStatus,
};

/// Nothing removes an entry, and in time its Service's id may be another's.
const SHOWN_FOR: Duration = Duration::from_secs(600);

/// The latest come first.
pub fn recent(maps: &MapIds, directory: &Directory) -> Result<Vec<RefusalStatus>, Error> {
    let (map, now) = (RawMap::open(maps, "REFUSALS")?, kernel::now());
    let mut found = Vec::new();
    // A walk starts over when a packet evicts the key that it stands on, so a flood could prolong it.
    for key in HashSet::<_>::from_iter(map.first_keys(4 * map.entries as usize)?) {
        let Some(value) = map.get(&key)? else {
            continue;
        };
        let Refusal {
            pod,
            at,
            service,
            reason,
        } = pod_read_unaligned(&value);
        if now.since(at).duration() <= SHOWN_FOR {
            let tuple = pod_read_unaligned(&key);
            found.push(RefusalStatus {
                refusal: directory.describe_refusal(&tuple, pod, service, reason.into()),
                age_seconds: seconds(now.since(at)),
            });
        }
    }
    found.sort_by(|a, b| a.age_seconds.total_cmp(&b.age_seconds));
    Ok(found)
}
