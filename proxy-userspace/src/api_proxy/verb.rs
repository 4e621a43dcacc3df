//! What a request does, in RBAC's words. They are a fixed few, and so fit for a metric's label.

use hyper::{Method, Uri};

pub const WATCH: &str = "watch";

pub fn of(method: &Method, uri: &Uri, is_upgrade: bool) -> &'static str {
    let segments = Vec::from_iter(uri.path().trim_matches('/').split('/').take(8));
    let resource = match segments[..] {
        ["api", _, ref rest @ ..] | ["apis", _, _, ref rest @ ..] => rest,
        _ => &[],
    };
    let is_collection = matches!(resource, [_] | ["namespaces", _, _]);
    match *method {
        Method::GET if resource.first() == Some(&WATCH) => WATCH,
        Method::GET if is_collection && asks_to_watch(uri) => WATCH,
        _ if is_upgrade => "connect",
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

/// The API server reads the first value, and takes all but two as true.
fn asks_to_watch(uri: &Uri) -> bool {
    let mut pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let value = pairs.find(|(key, _)| key == WATCH).map(|it| it.1);
    value.is_some_and(|it| it != "0" && !it.eq_ignore_ascii_case("false"))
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
            ("BREW /api/v1/pods", "other"),
        ] {
            let (method, uri) = request.split_once(' ').unwrap();
            let found = of(&method.parse().unwrap(), &uri.parse().unwrap(), false);
            assert_eq!(found, verb, "{request}");
        }
    }
}
