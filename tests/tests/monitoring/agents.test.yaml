# For `promtool test rules`. In each test one subject is in trouble, and the others nearly are.
rule_files: [alerts.yaml]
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

  - name: the tunnel's first drop fires, and a forbidden destination is a refusal
    interval: 1m
    input_series:
      - {series: 'outfall_drops_total{job="outfall", group="g", pod="p", service="shop/policy/partner", reason="clock_skew"}', values: 0 0 1x9}
      - {series: 'outfall_drops_total{job="outfall", group="g", pod="p", service="shop/policy/partner", reason="bad_seal"}', values: 4x11}
      - {series: 'outfall_drops_total{job="outfall", group="g", pod="p", service="shop/policy/partner", reason="forbidden"}', values: 0 0 1x9}
    alert_rule_test:
      - {alertname: OutfallTunnelDropsPackets, eval_time: 1m, exp_alerts: []}
      - alertname: OutfallTunnelDropsPackets
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, group: g, reason: clock_skew}
            exp_annotations:
              summary: "A group drops packets that come through the tunnel."
              description: "Group g dropped wrapped packets in the last 5 minutes: clock_skew."
      - alertname: OutfallRefusingConnections
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, group: g, service: shop/policy/partner, reason: forbidden}
            exp_annotations:
              summary: "A proxy has turned clients away."
              description: "Clients of shop/policy/partner were refused in the last 5 minutes: forbidden."
      - {alertname: OutfallTunnelDropsPackets, eval_time: 8m, exp_alerts: []}

  - name: an agent that stays unready fires, and one that starts does not
    interval: 1m
    input_series:
      - {series: 'outfall_agent_ready{job="outfall-agent", node="a"}', values: 0x6}
      - {series: 'outfall_agent_ready{job="outfall-agent", node="b"}', values: 0 0 1x4}
    alert_rule_test:
      - {alertname: OutfallAgentNotReady, eval_time: 4m, exp_alerts: []}
      - alertname: OutfallAgentNotReady
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, node: a}
            exp_annotations:
              summary: "A node's agent runs, but cannot do its work."
              description: "On a, the CNI plugin is not installed or no plan is in force, so Pods may wait or bypass their policies."

  - name: a repair of the CNI config fires for a while, and an old one does not
    interval: 1m
    input_series:
      - {series: 'outfall_agent_cni_repairs_total{job="outfall-agent", node="a"}', values: 0 0 1x20}
      - {series: 'outfall_agent_cni_repairs_total{job="outfall-agent", node="b"}', values: 3x22}
    alert_rule_test:
      - {alertname: OutfallCniConfigRewritten, eval_time: 1m, exp_alerts: []}
      - alertname: OutfallCniConfigRewritten
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              summary: "Another program has changed a node's CNI config."
              description: "The agent of a had to write its CNI config again in the last 15 minutes."
      - {alertname: OutfallCniConfigRewritten, eval_time: 18m, exp_alerts: []}

  - name: a policy that no agent can read fires once
    interval: 1m
    input_series:
      - {series: 'outfall_agent_unreadable_policies{job="outfall-agent", node="a"}', values: 0 1x6 0}
      - {series: 'outfall_agent_unreadable_policies{job="outfall-agent", node="b"}', values: 0 1x6 0}
    alert_rule_test:
      - {alertname: OutfallPolicyUnreadable, eval_time: 5m, exp_alerts: []}
      - alertname: OutfallPolicyUnreadable
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The agents cannot read a policy."
              description: "The agents cannot read 1 of the policies, and refuse their Pods those destinations."
      - {alertname: OutfallPolicyUnreadable, eval_time: 8m, exp_alerts: []}

  - name: a Pod whose network namespace stays unknown fires
    interval: 1m
    input_series:
      - {series: 'outfall_agent_pods{job="outfall-agent", node="b", state="not_found"}', values: 1x3}
    alert_rule_test:
      - alertname: OutfallPodsNotCaptured
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, node: b, state: not_found}
            exp_annotations:
              summary: "Some Pods may bypass their policies."
              description: "The agent of b has not captured 1 of its Pods: not_found."

  - name: a witness that stays away fires, and one that restarts does not
    interval: 1m
    input_series:
      - {series: 'up{job="outfall-witness", node="a"}', values: 0x11}
      - {series: 'up{job="outfall-witness", node="b"}', values: 1x8 0x2}
    alert_rule_test:
      - {alertname: OutfallWitnessDown, eval_time: 9m, exp_alerts: []}
      - alertname: OutfallWitnessDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              summary: "A node's witness does not answer."
              description: "Drains cannot learn whether a has let go of a proxy, so they take longer and prove less."
