# For `promtool test rules`. In each test one subject is in trouble, and the others nearly are.
rule_files: [alerts.yaml]
tests:
  - name: a target that stays down fires, and one that comes back does not
    interval: 1m
    input_series:
      - {series: 'outfall_service_up{job="outfall", namespace="egress", release="a", pod="p", service="db"}', values: 1 0x5 1}
      - {series: 'outfall_service_up{job="outfall", namespace="egress", release="a", pod="q", service="db"}', values: 1x7}
      - {series: 'outfall_service_up{job="outfall", namespace="egress", release="a", pod="p", service="blip"}', values: 1 1 0 0 1x3}
    alert_rule_test:
      - {alertname: OutfallTargetDown, eval_time: 2m, exp_alerts: []}
      - alertname: OutfallTargetDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: egress, release: a, service: db}
            exp_annotations:
              summary: A target has no address or no route.
              description: db refuses new connections on 1 of its proxies.
      - {alertname: OutfallTargetDown, eval_time: 7m, exp_alerts: []}

  - name: failures on one proxy fire, and a small share or a single one does not
    interval: 1m
    input_series:
      - {series: 'outfall_connections_total{job="outfall", pod="p", service="db", protocol="tcp"}', values: 0+10x15}
      - {series: 'outfall_connect_failures_total{job="outfall", pod="p", service="db", reason="timeout"}', values: 0+2x15}
      - {series: 'outfall_connect_failures_total{job="outfall", pod="p", service="db", reason="refused"}', values: 0+1x15}
      - {series: 'outfall_connections_total{job="outfall", pod="q", service="db", protocol="tcp"}', values: 0+1000x15}
      - {series: 'outfall_connect_failures_total{job="outfall", pod="q", service="db", reason="timeout"}', values: 0x15}
      - {series: 'outfall_connections_total{job="outfall", pod="p", service="flaky", protocol="tcp"}', values: 0+10x15}
      - {series: 'outfall_connect_failures_total{job="outfall", pod="p", service="flaky", reason="refused"}', values: 0+2x15}
      - {series: 'outfall_connections_total{job="outfall", pod="p", service="once", protocol="tcp"}', values: 0 1x14}
      - {series: 'outfall_connect_failures_total{job="outfall", pod="p", service="once", reason="refused"}', values: 0 1x14}
    alert_rule_test:
      - {alertname: OutfallTargetNotAnswering, eval_time: 5m, exp_alerts: []}
      - alertname: OutfallTargetNotAnswering
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, service: db}
            exp_annotations:
              summary: A target does not accept connections.
              description: Over a quarter of the connections to db fail, on 1 of its proxies.

  - name: source ports fire above 80% on the busiest proxy
    interval: 1m
    input_series:
      - {series: 'outfall_source_ports_used_ratio{job="outfall", pod="p", service="db"}', values: 0.85x6}
      - {series: 'outfall_source_ports_used_ratio{job="outfall", pod="q", service="db"}', values: 0.1x6}
      - {series: 'outfall_source_ports_used_ratio{job="outfall", pod="p", service="busy"}', values: 0.79x6}
    alert_rule_test:
      - {alertname: OutfallSourcePortsNearlyUsedUp, eval_time: 4m, exp_alerts: []}
      - alertname: OutfallSourcePortsNearlyUsedUp
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, service: db}
            exp_annotations:
              summary: A proxy is running out of source ports.
              description: db uses 85% of the source ports on its busiest proxy.

  - name: a flow table fires above 80% of its own size
    interval: 1m
    input_series:
      - {series: 'outfall_flows{job="outfall", pod="small"}', values: 900x6}
      - {series: 'outfall_flows_capacity{job="outfall", pod="small"}', values: 1000x6}
      - {series: 'outfall_flows{job="outfall", pod="large"}', values: 7900x6}
      - {series: 'outfall_flows_capacity{job="outfall", pod="large"}', values: 10000x6}
    alert_rule_test:
      - {alertname: OutfallFlowTableNearlyFull, eval_time: 4m, exp_alerts: []}
      - alertname: OutfallFlowTableNearlyFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, pod: small}
            exp_annotations:
              summary: A proxy's flow table is nearly full.
              description: The flow table of small is 90% full.

  - name: the very first refusal fires, and old refusals and other drops do not
    interval: 1m
    input_series:
      - {series: 'outfall_drops_total{job="outfall", pod="p", service="db", reason="table_full"}', values: 0 0 0 1x9}
      - {series: 'outfall_drops_total{job="outfall", pod="p", service="db", reason="no_route"}', values: 40x12}
      - {series: 'outfall_drops_total{job="outfall", pod="p", service="db", reason="too_big"}', values: 1+5x12}
    alert_rule_test:
      - {alertname: OutfallRefusingConnections, eval_time: 2m, exp_alerts: []}
      - alertname: OutfallRefusingConnections
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, service: db, reason: table_full}
            exp_annotations:
              summary: A proxy has turned clients away.
              description: "Clients of db were refused in the last 5 minutes: table_full."
      - {alertname: OutfallRefusingConnections, eval_time: 9m, exp_alerts: []}
