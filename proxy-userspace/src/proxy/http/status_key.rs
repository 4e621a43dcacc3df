//! Keeps the Services' names and counts from other workloads, all of which can reach the HTTP port.
//!
//! An address tells nothing of a caller that is masqueraded or relayed, so a caller shows a key. The
//! chart and the operator choose the Pod's UID. Whoever may read the Pod in the API knows that, as
//! Prometheus's discovery, the operator and `outfall status --group` do, and no team can guess it.

use sha2::{Digest, Sha256};

/// What a request has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Granted,
    NoKey,
    WrongKey,
}

/// Judges a query by the `wanted` key, and returns the rest of it.
pub fn check(wanted: Option<&str>, query: &str) -> (Access, String) {
    let (keys, rest): (Vec<_>, Vec<_>) =
        query.split('&').partition(|pair| pair.starts_with("key="));
    let given = keys
        .first()
        .and_then(|pair| form_urlencoded::parse(pair.as_bytes()).next());
    let access = match (wanted, given) {
        (None, _) => Access::Granted,
        (_, None) => Access::NoKey,
        // Digests are compared, so that the time taken tells nothing of the key.
        (Some(wanted), Some((_, given))) if Sha256::digest(wanted) == Sha256::digest(&*given) => {
            Access::Granted
        }
        _ => Access::WrongKey,
    };
    (access, rest.join("&"))
}

#[cfg(test)]
mod tests {
    use super::{Access::*, *};
    use crate::model::status::with_key;

    #[test]
    fn only_the_whole_key_grants_access_and_the_route_never_sees_it() {
        for (query, access, rest) in [
            ("", NoKey, ""),
            ("observe", NoKey, "observe"),
            ("key=", WrongKey, ""),
            ("key=secre", WrongKey, ""),
            ("key=guess&key=secret", WrongKey, ""),
            ("limit=1&key=secret&service=a", Granted, "limit=1&service=a"),
        ] {
            assert_eq!(check(Some("secret"), query), (access, rest.into()));
            assert_eq!(check(None, query), (Granted, rest.into()));
        }
    }

    #[test]
    fn a_key_full_of_url_syntax_survives_the_query() {
        let path = with_key("/preshutdown?observe", Some("a&b= %"));
        let (_, query) = path.split_once('?').unwrap();
        assert_eq!(check(Some("a&b= %"), query), (Granted, "observe".into()));
    }
}
