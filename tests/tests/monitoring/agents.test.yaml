# For `promtool test rules`. In each test one subject is in trouble, and the others nearly are.
rule_files: [../../../deploy/chart/files/alerts.yaml]
tests:
  - name: an agent that stays away fires, and one that restarts does not
    interval: 1m
    input_series:
      - {series: 'up{job="outfall-agent", node="a"}', values: 1 0x5}
      - {series: 'up{job="outfall-agent", node="b"}', values: 1 1 1 0 0 1 1}
    alert_rule_test:
      - {alertname: OutfallAgentDown, eval_time: 2m, exp_alerts: []}
      - alertname: OutfallAgentDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              summary: A node's agent does not answer.
              description: On a, policies stand still, and new Pods of namespaces with policies cannot start.

  - name: Pods that stay without programs fire, and those that have them do not
    interval: 1m
    input_series:
      - {series: 'outfall_agent_pods{job="outfall-agent", node="a", state="failed"}', values: 0 2x5}
      - {series: 'outfall_agent_pods{job="outfall-agent", node="a", state="captured"}', values: 40x6}
      - {series: 'outfall_agent_pods{job="outfall-agent", node="b", state="not_found"}', values: 0 0 1 1 0 0 0}
    alert_rule_test:
      - {alertname: OutfallPodsNotCaptured, eval_time: 2m, exp_alerts: []}
      - alertname: OutfallPodsNotCaptured
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, node: a, state: failed}
            exp_annotations:
              summary: Some Pods may bypass their policies.
              description: "The agent of a has not captured 2 of its Pods: failed."

  - name: the first refusal of a policy's flow fires
    interval: 1m
    input_series:
      - {series: 'outfall_drops_total{job="outfall", pod="p", service="shop/policy/partner", reason="clock_skew"}', values: 0 0 1x3}
      - {series: 'outfall_drops_total{job="outfall", pod="p", service="shop/policy/partner", reason="forbidden"}', values: 0x5}
    alert_rule_test:
      - alertname: OutfallRefusingConnections
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, service: shop/policy/partner, reason: clock_skew}
            exp_annotations:
              summary: A proxy has turned clients away.
              description: "Clients of shop/policy/partner were refused in the last 5 minutes: clock_skew."
