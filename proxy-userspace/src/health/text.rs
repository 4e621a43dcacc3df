//! Writes the results of checks as the Kubernetes API server does.

use std::fmt::Write;

use hyper::StatusCode;

use super::Check;

/// The answer to `/ROUTE?QUERY`. A failure is always verbose.
pub fn all(route: &str, checks: &[Check], query: &str) -> (StatusCode, String) {
    let (mut verbose, mut excluded) = (false, Vec::new());
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        match &*key {
            "verbose" => verbose = true,
            "exclude" => excluded.extend(value.split(',').map(|name| name.trim().to_owned())),
            _ => {}
        }
    }
    let (mut text, mut failed) = (String::new(), false);
    for Check { name, failure } in checks {
        // Writing to a String cannot fail.
        let _ = match failure {
            _ if excluded.iter().any(|other| other == name) => {
                writeln!(text, "[+]{name} excluded: ok")
            }
            None => writeln!(text, "[+]{name} ok"),
            Some(cause) => {
                failed = true;
                writeln!(text, "[-]{name} failed: {cause}")
            }
        };
    }
    excluded.retain(|name| checks.iter().all(|check| check.name != name));
    if !excluded.is_empty() {
        let _ = writeln!(text, "warn: no check to exclude is named {excluded:?}");
    }
    match (failed, verbose) {
        (true, _) => (
            StatusCode::SERVICE_UNAVAILABLE,
            format!("{text}{route} check failed\n"),
        ),
        (false, true) => (StatusCode::OK, format!("{text}{route} check passed\n")),
        (false, false) => (StatusCode::OK, "ok".into()),
    }
}

/// The answer to `/ROUTE/NAME`.
pub fn one(route: &str, checks: &[Check], name: &str) -> (StatusCode, String) {
    match checks.iter().position(|check| check.name == name) {
        Some(index) => all(route, &checks[index..=index], ""),
        None => {
            let known: Vec<_> = checks.iter().map(|check| check.name).collect();
            let text = format!("no such check; {route} has {}\n", known.join(", "));
            (StatusCode::NOT_FOUND, text)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checks() -> [Check; 2] {
        [("ping", None), ("drain", Some("leaving".to_owned()))]
            .map(|(name, failure)| Check { name, failure })
    }

    #[test]
    fn a_failure_lists_every_check() {
        let (status, text) = all("readyz", &checks(), "");
        assert_eq!(status, 503);
        let expected = "[+]ping ok\n[-]drain failed: leaving\nreadyz check failed\n";
        assert_eq!(text, expected);
    }

    #[test]
    fn an_excluded_check_cannot_fail_and_an_unknown_one_is_pointed_out() {
        assert_eq!(all("readyz", &checks(), "exclude=drain").1, "ok");
        let (status, text) = all("readyz", &checks(), "verbose&exclude=drian&exclude=drain");
        assert_eq!(status, 200);
        assert!(text.contains("[+]drain excluded: ok\n") && text.contains("\"drian\""));
    }

    #[test]
    fn one_check_answers_for_itself() {
        let status = |name| one("readyz", &checks(), name).0.as_u16();
        assert_eq!(["ping", "drain", "other"].map(status), [200, 503, 404]);
    }
}
