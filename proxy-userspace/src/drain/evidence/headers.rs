//! Tells from the headers of a health check who answered it.

use std::net::IpAddr;

use hyper::HeaderMap;

use crate::{drain::Answer, model::Family};

pub const POD_IPV4: &str = "pod-ipv4";
pub const POD_IPV6: &str = "pod-ipv6";
pub const DRAINING: &str = "outfall-draining";

/// `own` are this Pod's addresses, in canonical form.
pub(super) fn read(headers: &HeaderMap, own: &[IpAddr]) -> Answer {
    let mut addresses = Vec::new();
    for (name, family) in [(POD_IPV4, Family::V4), (POD_IPV6, Family::V6)] {
        for value in headers.get_all(name) {
            let parsed = value
                .to_str()
                .ok()
                .and_then(|text| text.trim().parse().ok());
            match parsed.filter(|&ip| Family::of(ip) == family && !ip.is_unspecified()) {
                Some(address) => addresses.push(address.to_canonical()),
                None => return Answer::Lost(format!("its Pod-{family} header is no address")),
            }
        }
    }
    if addresses.iter().any(|address| own.contains(address)) {
        return Answer::Here;
    }
    let says_true =
        |value: &hyper::header::HeaderValue| value.as_bytes().eq_ignore_ascii_case(b"true");
    match addresses.first() {
        Some(&pod) => Answer::Elsewhere {
            pod,
            draining: headers.get_all(DRAINING).iter().any(says_true),
        },
        None => Answer::Lost("the answer has no Pod-IPv4 or Pod-IPv6 header".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(headers: &[(&'static str, &str)]) -> Answer {
        let pair = |&(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
        let own = ["192.0.2.1", "2001:db8::1"].map(|ip| ip.parse().unwrap());
        read(&headers.iter().map(pair).collect(), &own)
    }

    #[test]
    fn this_pod_is_known_by_any_spelling_of_either_address() {
        for headers in [
            &[(POD_IPV4, "192.0.2.1")][..],
            &[(POD_IPV6, "2001:DB8:0:0:0:0:0:0001")],
            &[(POD_IPV6, "::ffff:192.0.2.1")],
            &[(POD_IPV4, "192.0.2.9"), (POD_IPV6, "2001:db8::1")],
            &[(POD_IPV4, "192.0.2.9"), (POD_IPV4, "192.0.2.1")],
        ] {
            assert_eq!(answer(headers), Answer::Here, "{headers:?}");
        }
    }

    #[test]
    fn another_pod_is_a_successor_unless_it_drains() {
        let other = (POD_IPV4, "192.0.2.10");
        let pod = other.1.parse().unwrap();
        let elsewhere = |draining| Answer::Elsewhere { pod, draining };
        assert_eq!(answer(&[other]), elsewhere(false));
        assert_eq!(answer(&[other, (DRAINING, "True")]), elsewhere(true));
    }

    #[test]
    fn a_missing_or_malformed_header_is_no_evidence() {
        for headers in [
            &[][..],
            &[(POD_IPV4, "")],
            &[(POD_IPV4, "pod-7")],
            &[(POD_IPV4, "0.0.0.0")],
            &[(POD_IPV4, "2001:db8::9")],
            &[(POD_IPV4, "192.0.2.9"), (POD_IPV6, "?")],
        ] {
            assert!(matches!(answer(headers), Answer::Lost(_)), "{headers:?}");
        }
    }
}
