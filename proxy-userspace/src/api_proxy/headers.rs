//! Which headers cross the proxy.

use std::net::IpAddr;

use hyper::{
    HeaderMap, StatusCode,
    header::{self, HeaderName, HeaderValue},
};

use super::{identity::Identity, refusal::Refusal};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
/// How a browser, which can set no header on a WebSocket, shows its token.
const BEARER_PROTOCOL: &str = "base64url.bearer.authorization.k8s.io.";
const OF_ONE_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// The protocol that a request asks to switch to. Not HTTP/2, whose requests would pass unseen.
pub fn upgrade(headers: &HeaderMap) -> Option<HeaderValue> {
    let asks =
        listed(headers, header::CONNECTION).any(|option| option.eq_ignore_ascii_case("upgrade"));
    let is_http =
        listed(headers, header::UPGRADE).any(|protocol| protocol.eq_ignore_ascii_case("h2c"));
    headers
        .get(header::UPGRADE)
        .filter(|_| asks && !is_http)
        .cloned()
}

/// Removes what is about one connection. It comes before anything is added, or a caller could
/// name the proxy's headers in `Connection` and have them removed.
pub fn end_hop(headers: &mut HeaderMap) {
    let named = Vec::from_iter(listed(headers, header::CONNECTION).map(str::to_owned));
    for name in named.iter().map(String::as_str).chain(OF_ONE_HOP) {
        headers.remove(name);
    }
}

/// Makes a caller's headers those of a request to the API server.
pub fn forward(headers: &mut HeaderMap, peer: IpAddr) {
    let upgrade = upgrade(headers);
    end_hop(headers);
    headers.remove(header::HOST);
    headers.remove(header::EXPECT);
    if let Some(protocol) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
    // A caller's own would put an address of its choice into the API server's audit log.
    headers.remove("x-real-ip");
    if let Ok(peer) = HeaderValue::try_from(peer.to_string()) {
        headers.insert(FORWARDED_FOR, peer);
    }
}

pub fn refuse_impersonation(headers: &HeaderMap) -> Result<(), Refusal> {
    let own = (headers.keys()).find(|name| name.as_str().starts_with("impersonate-"));
    own.map_or(Ok(()), |_| {
        let why = "this proxy acts as the user in your certificate, and takes no Impersonate-* \
                   header; leave out --as, --as-group and --as-uid";
        Err(Refusal::new(StatusCode::FORBIDDEN, why))
    })
}

/// Replaces every credential of the caller's with the proxy's, and names the caller.
pub fn impersonate(headers: &mut HeaderMap, bearer: &HeaderValue, identity: &Identity) {
    let is_claim = |name: &&HeaderName| name.as_str().starts_with("x-remote-");
    for name in Vec::from_iter(headers.keys().filter(is_claim).cloned()) {
        headers.remove(name);
    }
    let protocols = listed(headers, header::SEC_WEBSOCKET_PROTOCOL);
    let protocols =
        Vec::from_iter(protocols.filter(|protocol| !protocol.starts_with(BEARER_PROTOCOL)));
    match HeaderValue::try_from(protocols.join(", ")) {
        Ok(rest) if !rest.is_empty() => headers.insert(header::SEC_WEBSOCKET_PROTOCOL, rest),
        _ => headers.remove(header::SEC_WEBSOCKET_PROTOCOL),
    };
    headers.remove(header::COOKIE);
    headers.insert(header::AUTHORIZATION, bearer.clone());
    headers.extend(identity.headers.clone());
}

fn listed(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let texts = headers
        .get_all(name)
        .into_iter()
        .flat_map(HeaderValue::to_str);
    texts.flat_map(|text| text.split(',')).map(str::trim)
}
