//! The API proxy's config.

use crate::{
    config::{Error, Format, api_to_json},
    model::api_proxy::ApiConfig,
};

const TLS: &str = "version: v1\ntls: {certFile: a, keyFile: b}\n";

fn read(rest: &str) -> Result<ApiConfig, Error> {
    ApiConfig::parse("api.yaml", format!("{TLS}{rest}").as_bytes())
}

#[test]
fn the_canonical_form_loads_again_as_the_same() {
    for rest in [
        "mode: noauth",
        "clientCAFile: c\nhealthCheck: http://api.svc:9002/healthz",
        "clientCAFile: c\nallowSystem: [system:masters]\nlimits: {requests: 7}
grants: [{groups: [ops], addGroups: [system:masters]}]\nshutdownDelay: 0s
upstream: {url: 'https://[2001:db8::1]:6443', tokenFile: t, caFile: /ca}",
    ] {
        let config = read(rest).unwrap();
        let again = ApiConfig::parse("again", api_to_json(&config).to_string().as_bytes());
        assert_eq!(again, Ok(config));
    }
}

#[test]
fn a_mistake_is_named_with_its_key() {
    for (rest, key, words) in [
        ("", "clientCAFile", "missing"),
        ("mode: none", "mode", "auth or noauth"),
        (
            "mode: noauth\nclientCAFile: c",
            "clientCAFile",
            "checks no certificate",
        ),
        (
            "mode: noauth\nupstream: {tokenFile: t}",
            "upstream.tokenFile",
            "sends no token",
        ),
        (
            "mode: noauth\nupstream: {url: 'http://192.0.2.1'}",
            "upstream.url",
            "in the clear",
        ),
        (
            "mode: noauth\nupstream: {url: 'https://a/k8s'}",
            "upstream.url",
            "no path",
        ),
        (
            "mode: noauth\nshutdownDelay: 5m",
            "shutdownDelay",
            "drain.deadline",
        ),
        (
            "mode: noauth\nlimits: {conections: 1}",
            "limits.conections",
            "`connections`",
        ),
        (
            "clientCAFile: c\nupstream: {url: 'https://a'}",
            "upstream.tokenFile",
            "missing",
        ),
        (
            "clientCAFile: c\ngrants: [{addGroups: [a]}]",
            "grants[0]",
            "nobody",
        ),
        (
            "clientCAFile: c\ngrants: [{users: [a], addGroups: [system:masters]}]",
            "grants[0].addGroups[0]",
            "allowSystem",
        ),
    ] {
        let error = read(rest).unwrap_err();
        assert_eq!(error.key(), key, "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_key_that_is_pasted_in_is_not_repeated() {
    let error = read("clientCAFile: |\n  -----BEGIN\n  secret\n").unwrap_err();
    assert!(!error.to_string().contains("secret"), "{error}");
}
