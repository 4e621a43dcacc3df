//! The rendered config, as the gateway reads it.

use serde_json::json;

use crate::helm::{entry, render};

#[test]
fn the_defaults_make_a_valid_config() {
    assert_eq!(render(json!({})).config()["services"], json!([]));
}

#[test]
fn every_setting_reaches_the_gateway() {
    let drain =
        json!({"deadline": "2m", "quietPeriod": "3s", "giveUpAfter": "9s", "closeIdleAfter": "7s"});
    let limits = json!({"flows": 16_777_216, "sourcePorts": "2000-2999"});
    let timeouts = json!({"tcpEstablished": "1h", "tcpHandshake": "5s", "udp": "30s"});
    let ports = json!([{"protocol": "UDP", "listenPort": 1053, "targetPort": 53}]);
    let mut service = json!({
        "name": "dns", "target": "2001:db8::10", "ports": ports,
        "allowFrom": ["10.0.0.0/8", "fd00::/64"], "via": "wg0", "closeIdleAfter": "4s",
        "maxConnections": 2_000_000,
    });
    let values =
        json!({"services": [service], "drain": drain, "limits": limits, "timeouts": timeouts});
    service["healthCheck"] = json!("http://dns.egress.svc:9002/healthz");
    assert_eq!(
        render(values).config(),
        json!({
            "version": "v1", "services": [service],
            "drain": drain, "limits": limits, "timeouts": timeouts,
        })
    );
}

#[test]
fn an_empty_allow_list_still_admits_nobody() {
    let mut service = entry("db", 5432);
    service["allowFrom"] = json!([]);
    let config = render(json!({"services": [service]})).config();
    assert_eq!(config["services"][0]["allowFrom"], json!([]));
}

#[test]
fn names_that_look_like_other_types_stay_names() {
    for name in ["null", "true", "no", "e10"] {
        let service = json!({"name": name, "target": name, "via": "~", "ports": [{"port": 1}]});
        let config = render(json!({"services": [service]})).config();
        let read = ["name", "target", "via"].map(|key| &config["services"][0][key]);
        assert_eq!(read, [name, name, "~"]);
    }
}

#[test]
fn a_health_url_names_a_cluster_domain_only_when_given_one() {
    let url = |domain| {
        let values = json!({"services": [entry("db", 1)], "clusterDomain": domain});
        render(values).config()["services"][0]["healthCheck"].clone()
    };
    assert_eq!(url(""), "http://db.egress.svc:9002/healthz");
    assert_eq!(
        url("k8s.test."),
        "http://db.egress.svc.k8s.test:9002/healthz"
    );
}
