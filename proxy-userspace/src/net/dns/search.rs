//! Walks the search list, and tells a name that is gone from a resolver that is.
//!
//! hickory's own walk moves on after any failure and reports the last, so an outage could pass
//! for NXDOMAIN, or lead to another host further down the list.

use std::time::Duration;

use hickory_resolver::proto::rr::Name;

use super::{Found, Unresolved, conf::Conf, server::Reply};

/// In between, only the completion that answered is asked. In a Pod that saves three questions
/// in four.
pub(super) const SEARCH_EVERY: Duration = Duration::from_secs(60);
/// For a denial that names no TTL, and for an answer that lacks one family's reply.
const SHORT_TTL: Duration = Duration::from_secs(5);

/// The complete names that `name` may stand for, in the order of resolv.conf(5).
pub(super) fn candidates(name: &Name, conf: &Conf) -> Vec<Name> {
    let mut plain = name.clone();
    plain.set_fqdn(true);
    if name.is_fqdn() {
        return vec![plain];
    }
    let dots = usize::from(name.num_labels()).saturating_sub(1);
    let complete = |domain| name.clone().append_domain(domain).ok();
    let first = (dots >= conf.ndots).then(|| plain.clone());
    let last = (dots > 0 || !conf.no_tld_query || conf.search.is_empty()).then_some(plain);
    let mut names = Vec::new();
    for name in first
        .into_iter()
        .chain(conf.search.iter().filter_map(complete))
        .chain(last)
    {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

/// `last` is the good answer that is in use.
pub(super) async fn search<F: Future<Output = [Reply; 2]>>(
    given: &Name,
    candidates: &[Name],
    last: Option<&Found>,
    ask: impl Fn(Name) -> F,
) -> Result<Found, Unresolved> {
    let source = last.and_then(|found| found.source.as_ref());
    let source = source.filter(|source| candidates.contains(source));
    if let (Some(last), Some(source)) = (last, source)
        && last.searched.elapsed() < SEARCH_EVERY
    {
        match combine(source, ask(source.clone()).await, Some(last)) {
            Err(Unresolved::Denied { .. }) => {}
            result => {
                let searched = last.searched;
                return result.map(|found| Found { searched, ..found });
            }
        }
    }
    let (mut any_exists, mut least_ttl, mut passed_over) = (false, Duration::MAX, None);
    let mut list_has_ended = false;
    for name in candidates {
        // The name as it stands has its turn whatever befalls the list.
        let is_completed = name.num_labels() > given.num_labels();
        if list_has_ended && is_completed {
            continue;
        }
        let is_source = source == Some(name);
        let replies = ask(name.clone()).await;
        // With a source to come, the failure may be this one domain's.
        let is_dead_end = |reply: &Reply| matches!(reply, Reply::Silence(_) | Reply::Refusal(_));
        list_has_ended |= is_completed && source.is_none() && replies.iter().all(is_dead_end);
        match combine(name, replies, last.filter(|_| is_source)) {
            Ok(found) => return Ok(found),
            Err(Unresolved::Denied { exists, ttl }) => {
                (any_exists, least_ttl) = (any_exists || exists, least_ttl.min(ttl));
            }
            Err(failure) if is_source => return Err(failure),
            // A broken search domain must not hide the names behind it.
            Err(failure) => passed_over = Some(failure),
        }
    }
    Err(match passed_over {
        Some(failure) if source.is_none() => failure,
        _ => Unresolved::Denied {
            exists: any_exists,
            ttl: least_ttl,
        },
    })
}

/// Joins the replies for IPv4 and IPv6. A family whose reply is missing keeps its addresses.
fn combine(name: &Name, replies: [Reply; 2], last: Option<&Found>) -> Result<Found, Unresolved> {
    let (mut addresses, mut kept, mut failure) = (Vec::new(), Vec::new(), None);
    let (mut least_ttl, mut any_exists) = (None::<Duration>, false);
    // Some servers wrongly give NXDOMAIN for AAAA alone (RFC 4074), so only A's settles both.
    let is_gone = matches!(replies[0], Reply::Denied { exists: false, .. });
    for (reply, is_v4) in replies.into_iter().zip([true, false]) {
        let ttl = match reply {
            Reply::Addresses(found, ttl) => {
                addresses.extend(found);
                Some(ttl)
            }
            Reply::Denied { exists, ttl } => {
                any_exists |= exists;
                ttl
            }
            Reply::Error(cause) | Reply::Refusal(cause) | Reply::Silence(cause) => {
                let old = last.iter().flat_map(|found| &found.addresses);
                kept.extend(old.copied().filter(|address| address.is_ipv4() == is_v4));
                failure = Some(cause);
                Some(SHORT_TTL)
            }
        };
        least_ttl = least_ttl.into_iter().chain(ttl).min();
    }
    let ttl = least_ttl.unwrap_or(SHORT_TTL);
    if !addresses.is_empty() {
        addresses.append(&mut kept);
        return Ok(Found::new(addresses, ttl, Some(name.clone())));
    }
    // The family that is silent had nothing to keep, and the other has been denied.
    let is_emptied = last.is_some() && kept.is_empty();
    match failure {
        Some(cause) if !is_gone && !is_emptied => Err(Unresolved::Failed(cause)),
        _ => Err(Unresolved::Denied {
            exists: any_exists,
            ttl,
        }),
    }
}
