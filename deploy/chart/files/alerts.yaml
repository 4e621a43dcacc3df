# Outfall's alerts, as a Prometheus rule file. docs/guides/monitoring.md says what to do about each.
# Every selector begins with the job, and the chart narrows that matcher to its own release.
groups:
  - name: outfall
    rules:
      - alert: OutfallTargetDown
        expr: count by (namespace, release, service) (outfall_service_up{job="outfall"} == 0)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A target has no address or no route.
          description: "{{ $labels.service }} refuses new connections on {{ $value }} of its proxies."

      # Judged for each proxy, so that one node's trouble is not lost in the average.
      - alert: OutfallTargetNotAnswering
        expr: |
          count by (namespace, release, service) (
              sum without (reason) (rate(outfall_connect_failures_total{job="outfall"}[5m]))
            / sum without (protocol) (rate(outfall_connections_total{job="outfall"}[5m]))
            > 0.25
          )
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A target does not accept connections.
          description: "Over a quarter of the connections to {{ $labels.service }} fail, on {{ $value }} of its proxies."

      - alert: OutfallSourcePortsNearlyUsedUp
        expr: max by (namespace, release, service) (outfall_source_ports_used_ratio{job="outfall"}) > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A proxy is running out of source ports.
          description: "{{ $labels.service }} uses {{ $value | humanizePercentage }} of the source ports on its busiest proxy."

      - alert: OutfallFlowTableNearlyFull
        expr: |
          max by (namespace, release, pod) (
            outfall_flows{job="outfall"} / outfall_flows_capacity{job="outfall"}
          ) > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A proxy's flow table is nearly full.
          description: "The flow table of {{ $labels.pod }} is {{ $value | humanizePercentage }} full."

      - alert: OutfallRefusingConnections
        expr: |
          sum by (namespace, release, service, reason) (
            increase(outfall_drops_total{job="outfall", reason=~"bad_seal|clock_skew|forbidden|max_connections|no_route|not_allowed|ports_exhausted|table_full"}[5m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: A proxy has turned clients away.
          description: "Clients of {{ $labels.service }} were refused in the last 5 minutes: {{ $labels.reason }}."

      # A Pod exits right after its drain, so the outcome is seldom scraped. The second half finds a
      # countdown that broke off with less time left than lay between its last two scrapes, and
      # that was not seen to end well. That holds for any scrape interval.
      - alert: OutfallDrainHitDeadline
        expr: |
          group by (namespace, release, pod) (
              increase(outfall_drains_total{job="outfall", outcome="deadline"}[15m]) > 0
            or
                  last_over_time(outfall_drain_remaining_seconds{job="outfall"}[15m])
                < 0.5 - idelta(outfall_drain_remaining_seconds{job="outfall"}[15m])
              unless
                outfall_drain_remaining_seconds{job="outfall"}
              unless ignoring (outcome)
                increase(outfall_drains_total{job="outfall", outcome=~"safe|idle"}[15m]) > 0
          )
        labels:
          severity: warning
        annotations:
          summary: A drain ran to its deadline, which resets the connections still open.
          description: "The drain of {{ $labels.pod }} reached its deadline, or came within one scrape of it."

      # Until a proxy is withdrawn it awaits every node, as the last replica does for as long as it
      # is used. Its Services then wait too, which tells that from a node that lags.
      - alert: OutfallNodeHoldsDrain
        expr: |
          max by (namespace, release, pod) (outfall_drain_nodes_awaited{job="outfall"}) > 0
          unless on (namespace, release, pod)
            outfall_drain_waiting{job="outfall", reason="routed", service!=""}
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: A node has not let go of a draining proxy.
          description: "The drain of {{ $labels.pod }} waits for {{ $value }} of the nodes, whose Service rules may be stale."

      - alert: OutfallConfigNotLoaded
        expr: count by (namespace, release) (outfall_config_stale{job="outfall"} == 1)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The latest edit of the config is not in force.
          description: "An older config is in force on {{ $value }} of the proxies, and a new Pod would not start."

      # A proxy whose data plane cannot be read answers, but leaves out what the other alerts need.
      - alert: OutfallMetricsMissing
        expr: group by (namespace, release, pod) (up{job="outfall"} unless outfall_flows{job="outfall"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A proxy gives no traffic metrics.
          description: "{{ $labels.pod }} cannot be scraped or cannot read its counters, so the other alerts miss it."

      - alert: OutfallAddressHasNoOwner
        expr: sum by (namespace, release, group, address) (outfall_address_owner{job="outfall"}) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A floating address has no owner.
          description: "No proxy that can be scraped owns {{ $labels.address }}."

      # The members are scraped at different moments, so a move can look like this for one interval.
      - alert: OutfallAddressHasTwoOwners
        expr: sum by (namespace, release, group, address) (outfall_address_owner{job="outfall"}) > 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A floating address has more than one owner.
          description: "{{ $value }} proxies own {{ $labels.address }}, so they do not hear each other."

      - alert: OutfallNoStandbyInSync
        expr: |
          group by (namespace, release, group) (
              outfall_address_owner{job="outfall"} == 1
            and ignoring (address)
              outfall_replication_in_sync{job="outfall"} == 0
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The owner of floating addresses has no standby with its flows.
          description: "If the owner's node fails now, its connections are lost."

      - alert: OutfallReplicationLags
        expr: max by (namespace, release, group) (outfall_replication_lag_seconds{job="outfall"}) > 0.5
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A standby learns of new flows late.
          description: "A crash would lose the connections of the last {{ $value | humanizeDuration }}."

      # A few are usual while members come and go.
      - alert: OutfallMemberMessagesRejected
        expr: |
          sum by (namespace, release, group, reason) (
            increase(outfall_floating_rejected_total{job="outfall"}[5m])
          ) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Members keep rejecting heartbeats or replication.
          description: "Messages to the members have been ignored for 10 minutes: {{ $labels.reason }}."

      # A roll may move the addresses once for each member, so planned moves do not count.
      - alert: OutfallAddressesMoveOften
        expr: |
          sum by (namespace, release, group) (
            increase(outfall_address_moves_total{job="outfall", reason=~"election|failover"}[30m])
          ) > 2.5
        labels:
          severity: warning
        annotations:
          summary: Floating addresses keep moving unplanned.
          description: "They were taken over three times or more in the last 30 minutes."

      - alert: OutfallAgentDown
        expr: group by (namespace, release, node) (up{job="outfall-agent"} == 0)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A node's agent does not answer.
          description: "On {{ $labels.node }}, policies stand still, and new Pods of namespaces with policies cannot start."

      - alert: OutfallPodsNotCaptured
        expr: max by (namespace, release, node, state) (outfall_agent_pods{job="outfall-agent", state=~"failed|not_found"}) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Some Pods may bypass their policies.
          description: "The agent of {{ $labels.node }} has not captured {{ $value }} of its Pods: {{ $labels.state }}."
