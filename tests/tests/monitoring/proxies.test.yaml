# For `promtool test rules`. `stale` is what Prometheus records when a series or its Pod is gone.
rule_files: [alerts.yaml]
evaluation_interval: 15s
tests:
  - name: a Pod that vanishes at its deadline fires, and drains that end in time do not
    interval: 15s
    input_series:
      - {series: 'outfall_drain_remaining_seconds{job="outfall", pod="late"}', values: 59 44 29 14 stale}
      - {series: 'outfall_drains_total{job="outfall", pod="late", outcome="deadline"}', values: 0 0 0 0 stale}
      - {series: 'outfall_drains_total{job="outfall", pod="late", outcome="safe"}', values: 0 0 0 0 stale}
      - {series: 'outfall_drain_remaining_seconds{job="outfall", pod="in-time"}', values: 47 32 17 stale}
      - {series: 'outfall_drain_remaining_seconds{job="outfall", pod="quick"}', values: 290 stale}
      - {series: 'outfall_drain_remaining_seconds{job="outfall", pod="just-safe"}', values: 59 44 29 14 stale}
      - {series: 'outfall_drains_total{job="outfall", pod="just-safe", outcome="safe"}', values: 0 0 0 0 1 stale}
    alert_rule_test:
      - {alertname: OutfallDrainHitDeadline, eval_time: 45s, exp_alerts: []}
      - {alertname: OutfallDrainHitDeadline, eval_time: 1m, exp_alerts: &late [{
          exp_labels: {severity: warning, pod: late},
          exp_annotations: {
            summary: "A drain ran to its deadline, which resets the connections still open.",
            description: "The drain of late reached its deadline, or came within one scrape of it."}}]}
      - {alertname: OutfallDrainHitDeadline, eval_time: 15m, exp_alerts: *late}
      - {alertname: OutfallDrainHitDeadline, eval_time: 16m, exp_alerts: []}

  - name: the deadline is also seen by a Prometheus that scrapes once a minute
    interval: 1m
    input_series:
      - {series: 'outfall_drain_remaining_seconds{job="outfall", pod="late"}', values: 170 110 50 stale}
      - {series: 'outfall_drain_remaining_seconds{job="outfall", pod="in-time"}', values: 190 130 70 stale}
    alert_rule_test:
      - {alertname: OutfallDrainHitDeadline, eval_time: 3m, exp_alerts: *late}

  - name: a Pod that outlives its deadline fires once, by its counter
    interval: 15s
    input_series:
      - {series: 'outfall_drains_total{job="outfall", pod="late", outcome="deadline"}', values: 0 0 1x20}
      - {series: 'outfall_drains_total{job="outfall", pod="long-ago", outcome="deadline"}', values: 1x22}
      - {series: 'outfall_drains_total{job="outfall", pod="undone", outcome="cancelled"}', values: 0 0 1x20}
    alert_rule_test:
      - {alertname: OutfallDrainHitDeadline, eval_time: 15s, exp_alerts: []}
      - {alertname: OutfallDrainHitDeadline, eval_time: 5m, exp_alerts: *late}

  - name: a node that lags for a minute fires, and a brief wait or a last replica does not
    interval: 15s
    input_series:
      - {series: 'outfall_drain_nodes_awaited{job="outfall", pod="held"}', values: 0 3 1x5 0}
      - {series: 'outfall_drain_nodes_awaited{job="outfall", pod="brief"}', values: 0 3 1 0x5}
      - {series: 'outfall_drain_nodes_awaited{job="outfall", pod="last"}', values: 3x8}
      - {series: 'outfall_drain_waiting{job="outfall", pod="last", service="db", reason="routed"}', values: 1x8}
    alert_rule_test:
      - {alertname: OutfallNodeHoldsDrain, eval_time: 1m, exp_alerts: []}
      - alertname: OutfallNodeHoldsDrain
        eval_time: 90s
        exp_alerts:
          - exp_labels: {severity: warning, pod: held}
            exp_annotations:
              summary: A node has not let go of a draining proxy.
              description: The drain of held waits for 1 of the nodes, whose Service rules may be stale.
      - {alertname: OutfallNodeHoldsDrain, eval_time: 2m, exp_alerts: []}

  - name: a bad edit fires until it is mended
    interval: 1m
    input_series:
      - {series: 'outfall_config_stale{job="outfall", release="a", pod="p"}', values: 0 1x3 0}
      - {series: 'outfall_config_stale{job="outfall", release="a", pod="q"}', values: 0 1x3 0}
      - {series: 'outfall_config_stale{job="outfall", release="b", pod="r"}', values: 0x5}
    alert_rule_test:
      - {alertname: OutfallConfigNotLoaded, eval_time: 2m, exp_alerts: []}
      - alertname: OutfallConfigNotLoaded
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, release: a}
            exp_annotations:
              summary: The latest edit of the config is not in force.
              description: An older config is in force on 2 of the proxies, and a new Pod would not start.
      - {alertname: OutfallConfigNotLoaded, eval_time: 5m, exp_alerts: []}

  - name: a proxy with no metrics fires, and one that is replaced does not
    interval: 1m
    input_series:
      - {series: 'up{job="outfall", pod="silent"}', values: 0x6}
      - {series: 'up{job="outfall", pod="unreadable"}', values: 1x6}
      - {series: 'up{job="outfall", pod="well"}', values: 1x6}
      - {series: 'outfall_flows{job="outfall", pod="well"}', values: 0x6}
      - {series: 'up{job="outfall", pod="replaced"}', values: 0 0 stale}
      - {series: 'up{job="other", pod="stranger"}', values: 0x6}
    alert_rule_test:
      - {alertname: OutfallMetricsMissing, eval_time: 4m, exp_alerts: []}
      - alertname: OutfallMetricsMissing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, pod: silent}
            exp_annotations:
              summary: A proxy gives no traffic metrics.
              description: silent cannot be scraped or cannot read its counters, so the other alerts miss it.
          - exp_labels: {severity: warning, pod: unreadable}
            exp_annotations:
              summary: A proxy gives no traffic metrics.
              description: unreadable cannot be scraped or cannot read its counters, so the other alerts miss it.
