# For `promtool test rules`. `stale` is what Prometheus records when a series or its Pod is gone.
rule_files: [alerts.yaml]
tests:
  - name: a resource fires though its reason changes, and not if it is deleted or its whole group is down
    interval: 1m
    input_series:
      - {series: 'outfall_resource_ready{job="outfall-operator", kind="EgressService", resource_namespace="shop", name="db", group="g", reason="Pending"}', values: 0x4 stale}
      - {series: 'outfall_resource_ready{job="outfall-operator", kind="EgressService", resource_namespace="shop", name="db", group="g", reason="Invalid"}', values: _x5 0x7}
      - {series: 'outfall_resource_ready{job="outfall-operator", kind="ClusterEgressPolicy", name="all", group="missing", reason="GroupNotFound"}', values: 0x12}
      - {series: 'outfall_resource_ready{job="outfall-operator", kind="EgressService", resource_namespace="shop", name="well", group="g", reason="Serving"}', values: 1x12}
      - {series: 'outfall_resource_ready{job="outfall-operator", kind="IngressService", resource_namespace="shop", name="deleted", group="g", reason="Invalid"}', values: 0x8 stale}
      - {series: 'outfall_resource_ready{job="outfall-operator", kind="EgressPolicy", resource_namespace="shop", name="bystander", group="down", reason="NoProxies"}', values: 0x12}
      - {series: 'outfall_resource_ready{job="outfall-operator", kind="ProxyGroup", name="g", group="g", reason="Stalled"}', values: 0x12}
      - {series: 'outfall_group_proxies{job="outfall-operator", group="g", state="ready"}', values: 1x12}
      - {series: 'outfall_group_proxies{job="outfall-operator", group="down", state="ready"}', values: 0x12}
    alert_rule_test:
      - {alertname: OutfallResourceNotReady, eval_time: 9m, exp_alerts: []}
      - alertname: OutfallResourceNotReady
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, group: g, kind: EgressService, resource_namespace: shop, name: db}
            exp_annotations:
              summary: "A Service or a policy is not ready."
              description: "EgressService shop/db has not been ready for 10 minutes."
          - exp_labels: {severity: warning, group: missing, kind: ClusterEgressPolicy, name: all}
            exp_annotations:
              summary: "A Service or a policy is not ready."
              description: "ClusterEgressPolicy all has not been ready for 10 minutes."

  - name: a group that has stalled fires, and one that rolls does not
    interval: 1m
    input_series:
      - {series: 'outfall_resource_ready{job="outfall-operator", kind="ProxyGroup", name="stuck", group="stuck", reason="Stalled"}', values: 0x11}
      - {series: 'outfall_resource_ready{job="outfall-operator", kind="ProxyGroup", name="rolls", group="rolls", reason="Progressing"}', values: 0x11}
      - {series: 'outfall_resource_ready{job="outfall-operator", kind="ProxyGroup", name="well", group="well", reason="Ready"}', values: 1x11}
      - {series: 'outfall_resource_ready{job="outfall-operator", kind="EgressService", resource_namespace="shop", name="db", group="well", reason="Invalid"}', values: 0x11}
    alert_rule_test:
      - {alertname: OutfallGroupNotReady, eval_time: 9m, exp_alerts: []}
      - alertname: OutfallGroupNotReady
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, group: stuck}
            exp_annotations:
              summary: "A group is not ready."
              description: "Group stuck has not been ready for 10 minutes, and not because of a roll that goes on."

  - name: a group with no proxy fires soon, and one with too few later
    interval: 1m
    input_series:
      - {series: 'outfall_group_proxies{job="outfall-operator", group="down", state="desired"}', values: 2x31}
      - {series: 'outfall_group_proxies{job="outfall-operator", group="down", state="ready"}', values: 0x31}
      - {series: 'outfall_group_proxies{job="outfall-operator", group="short", state="desired"}', values: 3x31}
      - {series: 'outfall_group_proxies{job="outfall-operator", group="short", state="ready"}', values: 2x31}
      - {series: 'outfall_group_proxies{job="outfall-operator", group="new", state="desired"}', values: 2x31}
      - {series: 'outfall_group_proxies{job="outfall-operator", group="new", state="ready"}', values: 0 0 1 2x28}
    alert_rule_test:
      - {alertname: OutfallGroupDown, eval_time: 1m, exp_alerts: []}
      - alertname: OutfallGroupDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, group: down}
            exp_annotations:
              summary: "A group has no ready proxy."
              description: "No proxy of group down is ready, so its clients cannot connect."
      - {alertname: OutfallGroupLacksProxies, eval_time: 29m, exp_alerts: []}
      - alertname: OutfallGroupLacksProxies
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, group: short}
            exp_annotations:
              summary: "A group has fewer ready proxies than it should."
              description: "Group short has lacked 1 of its proxies for 30 minutes."

  - name: an operator that is gone or does not lead fires, and a change of leader does not
    interval: 1m
    input_series:
      - {series: 'up{job="outfall-operator", release="gone", pod="a"}', values: 1 stale}
      - {series: 'outfall_operator_leader{job="outfall-operator", release="gone", pod="a"}', values: 1 stale}
      - {series: 'up{job="outfall-operator", release="idle", pod="b"}', values: 1x60}
      - {series: 'outfall_operator_leader{job="outfall-operator", release="idle", pod="b"}', values: 1 0x59}
      - {series: 'up{job="outfall-operator", release="well", pod="c"}', values: 1x60}
      - {series: 'outfall_operator_leader{job="outfall-operator", release="well", pod="c"}', values: 1 0x59}
      - {series: 'up{job="outfall-operator", release="well", pod="d"}', values: 1x60}
      - {series: 'outfall_operator_leader{job="outfall-operator", release="well", pod="d"}', values: 0 0 1x58}
    alert_rule_test:
      - {alertname: OutfallOperatorDown, eval_time: 5m, exp_alerts: []}
      - alertname: OutfallOperatorDown
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: critical, release: gone}
            exp_annotations:
              summary: "No operator is at work."
              description: "No operator that can be scraped leads, so edits wait, and the alerts on groups and resources are silent."
          - exp_labels: {severity: critical, release: idle}
            exp_annotations:
              summary: "No operator is at work."
              description: "No operator that can be scraped leads, so edits wait, and the alerts on groups and resources are silent."

  - name: writes and watches that keep failing fire, however seldom they are tried, and a burst of failures does not
    interval: 1m
    input_series:
      - {series: 'outfall_operator_writes_total{job="outfall-operator", kind="Service", result="error"}', values: 1 2x5 3x5 4x5 5x5}
      - {series: 'outfall_operator_writes_total{job="outfall-operator", kind="Secret", result="error"}', values: 0 9x22}
      - {series: 'outfall_operator_writes_total{job="outfall-operator", kind="Secret", result="ok"}', values: 0+9x22}
      - {series: 'outfall_operator_watch_errors_total{job="outfall-operator", kind="Pod"}', values: 1+2x22}
    alert_rule_test:
      - {alertname: OutfallOperatorFailing, eval_time: 20m, exp_alerts: []}
      - alertname: OutfallOperatorFailing
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, kind: Service}
            exp_annotations:
              summary: "The operator's requests to the API keep failing."
              description: "The operator keeps failing to write or watch objects of kind Service."
          - exp_labels: {severity: warning, kind: Pod}
            exp_annotations:
              summary: "The operator's requests to the API keep failing."
              description: "The operator keeps failing to write or watch objects of kind Pod."

  - name: a certificate that ends in six days fires, and one that ends in eight does not
    interval: 1m
    input_series:
      - {series: 'outfall_api_certificate_expiry_timestamp_seconds{job="outfall-api-proxy", group="old"}', values: 518400x11}
      - {series: 'outfall_api_certificate_expiry_timestamp_seconds{job="outfall-api-proxy", group="well"}', values: 691200x11}
    alert_rule_test:
      - {alertname: OutfallApiCertificateExpires, eval_time: 9m, exp_alerts: []}
      - alertname: OutfallApiCertificateExpires
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, group: old}
            exp_annotations:
              summary: "The certificate of an API proxy ends within a week."
              description: "The certificate of group old ends within a week, or has ended."

  - name: many 5xx answers fire, and a few or the callers' own mistakes do not
    interval: 1m
    input_series:
      - {series: 'outfall_api_requests_total{job="outfall-api-proxy", group="cut", code="200"}', values: 0+80x7}
      - {series: 'outfall_api_requests_total{job="outfall-api-proxy", group="cut", code="502"}', values: 0+20x7}
      - {series: 'outfall_api_requests_total{job="outfall-api-proxy", group="well", code="403"}', values: 0+95x7}
      - {series: 'outfall_api_requests_total{job="outfall-api-proxy", group="well", code="503"}', values: 0+5x7}
    alert_rule_test:
      - {alertname: OutfallApiRequestsFail, eval_time: 5m, exp_alerts: []}
      - alertname: OutfallApiRequestsFail
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, group: cut}
            exp_annotations:
              summary: "An API proxy answers many requests with an error."
              description: "Over a tenth of the requests to group cut get a 5xx status."

  - name: an API proxy fires when it is silent or its config is stale, and not for lack of a flow table
    interval: 1m
    input_series:
      - {series: 'up{job="outfall-api-proxy", group="api", pod="silent"}', values: 0x6}
      - {series: 'up{job="outfall-api-proxy", group="api", pod="well"}', values: 1x6}
      - {series: 'outfall_config_stale{job="outfall-api-proxy", group="api", pod="well"}', values: 1x6}
    alert_rule_test:
      - alertname: OutfallMetricsMissing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, group: api, pod: silent}
            exp_annotations:
              summary: "A proxy gives no traffic metrics."
              description: "silent cannot be scraped or cannot read its counters, so the other alerts miss it."
      - alertname: OutfallConfigNotLoaded
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, group: api}
            exp_annotations:
              summary: "The latest edit of the config is not in force."
              description: "An older config is in force on 1 of the proxies, and a new Pod would not start."
