//! What a request does, in RBAC's words. They are a fixed few, and so fit for a metric's label.

use std::borrow::Cow;

use hyper::{Method, Uri};
use percent_encoding::percent_decode_str;

pub const WATCH: &str = "watch";

/// For an upgrade that the API server has agreed to. Any request can ask for one.
pub const CONNECT: &str = "connect";

pub fn of(method: &Method, uri: &Uri) -> &'static str {
    let path = decoded(uri);
    let resource = resource(&path);
    let is_collection = match resource[..] {
        ["namespaces", _, "status" | "finalize"] => false,
        [_] | ["namespaces", _, _] => true,
        _ => false,
    };
    match *method {
        Method::GET if resource.first() == Some(&WATCH) => WATCH,
        Method::GET if is_collection && is_set(uri, WATCH) => WATCH,
        Method::GET | Method::HEAD if is_collection => "list",
        Method::GET | Method::HEAD => "get",
        Method::POST => "create",
        Method::PUT => "update",
        Method::PATCH => "patch",
        Method::DELETE if is_collection => "deletecollection",
        Method::DELETE => "delete",
        _ => "other",
    }
}

/// Whether it is `kubectl logs -f`.
pub fn follows_log(method: &Method, uri: &Uri) -> bool {
    method == Method::GET
        && matches!(
            resource(&decoded(uri))[..],
            ["namespaces", _, "pods", _, "log"]
        )
        && is_set(uri, "follow")
}

/// The API server decodes a path before it splits it.
fn decoded(uri: &Uri) -> Cow<'_, str> {
    percent_decode_str(uri.path()).decode_utf8_lossy()
}

/// The first segments after the group and version.
fn resource(path: &str) -> Vec<&str> {
    let mut segments = path.trim_matches('/').split('/');
    match segments.next() {
        Some("api") => segments.skip(1).take(6).collect(),
        Some("apis") => segments.skip(2).take(6).collect(),
        _ => Vec::new(),
    }
}

/// The API server reads the first value, and takes all but two as true.
fn is_set(uri: &Uri, option: &str) -> bool {
    let mut pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let value = pairs.find(|(key, _)| key == option).map(|pair| pair.1);
    value.is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verbs_follow_the_path_and_the_query() {
        for (request, verb) in [
            ("GET /version", "get"),
            ("GET /apis/apps/v1", "get"),
            ("GET /api/v1/namespaces", "list"),
            ("GET /api/v1/namespaces/watch", "get"),
            ("GET /api/v1/namespaces/a/pods?watch=False", "list"),
            (
                "GET /apis/apps/v1/namespaces/a/deployments?limit=1&watch=1",
                "watch",
            ),
            ("GET /api/v1/watch/namespaces/a/pods/b", "watch"),
            ("GET /api/v1/namespaces/a/pods/b/log?watch=true", "get"),
            ("DELETE /api/v1/namespaces/a/pods", "deletecollection"),
            ("DELETE /api/v1/nodes/a", "delete"),
            ("DELETE /api/v1/namespaces/a%2Fpods", "deletecollection"),
            ("GET /%61pi/v1/secrets", "list"),
            ("GET /api/v1/namespaces/a/status", "get"),
            ("BREW /api/v1/pods", "other"),
        ] {
            let (method, uri) = request.split_once(' ').unwrap();
            let found = of(&method.parse().unwrap(), &uri.parse().unwrap());
            assert_eq!(found, verb, "{request}");
        }
    }
}
