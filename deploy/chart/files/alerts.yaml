# Outfall's alerts, as a Prometheus rule file. Each has a summary, a description and a cure.
# Every selector begins with the job, and the chart narrows that matcher to its own release.
groups:
  - name: outfall
    rules:
      - alert: OutfallTargetDown
        expr: count by (namespace, release, group, service) (outfall_service_up{job="outfall"} == 0)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A target has no address or no route.
          description: "{{ $labels.service }} refuses new connections on {{ $value }} of its proxies."
          cure: >-
            Run `outfall status` in one of the proxies. It says whether the name does not resolve, a route is
            missing or the `via` interface is down.

      # Judged for each proxy, so that one node's trouble is not lost in the average.
      - alert: OutfallTargetNotAnswering
        expr: |
          count by (namespace, release, group, service) (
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
          cure: >-
            See the dashboard for the reason. If it is `refused`, check the target and its port. If it is
            `timeout`, look for a firewall or a NetworkPolicy. If it is `unreachable`, check the routes.

      - alert: OutfallSourcePortsNearlyUsedUp
        expr: max by (namespace, release, group, service) (outfall_source_ports_used_ratio{job="outfall"}) > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A proxy is running out of source ports.
          description: "{{ $labels.service }} uses {{ $value | humanizePercentage }} of the source ports on its busiest proxy."
          cure: >-
            Find the client that holds so many connections with `outfall flows`. If they are all needed, add
            proxies, or widen `limits.sourcePorts` where you have narrowed it.

      - alert: OutfallFlowTableNearlyFull
        expr: |
          max by (namespace, release, group, pod) (
            outfall_flows{job="outfall"} / outfall_flows_capacity{job="outfall"}
          ) > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A proxy's flow table is nearly full.
          description: "The flow table of {{ $labels.pod }} is {{ $value | humanizePercentage }} full."
          cure: >-
            Raise `flows` in the group's ProxyClass, or `limits.flows` for the chart's own proxies. You can also
            add proxies, or shorten `timeouts`.

      - alert: OutfallRefusingConnections
        expr: |
          sum by (namespace, release, group, service, reason) (
            increase(outfall_drops_total{job="outfall", reason=~"forbidden|max_connections|no_route|not_allowed|ports_exhausted|table_full"}[5m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: A proxy has turned clients away.
          description: "Clients of {{ $labels.service }} were refused in the last 5 minutes: {{ $labels.reason }}."
          cure: >-
            For `not_allowed`, add the client to `allowFrom` if it belongs there. For `forbidden`, widen the
            group's `allowedTargets` or mend the policy. For `max_connections`, raise `maxConnections`. For
            `no_route`, `ports_exhausted` and `table_full`, run `outfall status` in a proxy.

      # A Pod exits right after its drain, so the outcome is seldom scraped. The second half finds a
      # countdown that broke off with less time left than lay between its last two scrapes, and
      # that was not seen to end well. That holds for any scrape interval.
      - alert: OutfallDrainHitDeadline
        expr: |
          group by (namespace, release, group, pod) (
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
          cure: >-
            The Pod's Event says what the drain waited for. For pools of idle connections set
            `drain.closeIdleAfter`, and for long transfers raise `drain.deadline`.

      # Until a proxy is withdrawn it awaits every node, as the last replica does for as long as it
      # is used. Its Services then wait too, which tells that from a node that lags.
      - alert: OutfallNodeHoldsDrain
        expr: |
          max by (namespace, release, group, pod) (outfall_drain_nodes_awaited{job="outfall"}) > 0
          unless on (namespace, release, pod)
            outfall_drain_waiting{job="outfall", reason="routed", service!=""}
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: A node has not let go of a draining proxy.
          description: "The drain of {{ $labels.pod }} waits for {{ $value }} of the nodes, whose Service rules may be stale."
          cure: >-
            Run `outfall status` in that Pod to learn which node it is. Restart that node's kube-proxy, or its
            witness if that does not answer.

      - alert: OutfallConfigNotLoaded
        expr: count by (namespace, release, group) (outfall_config_stale{job=~"outfall|outfall-api-proxy"} == 1)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The latest edit of the config is not in force.
          description: "An older config is in force on {{ $value }} of the proxies, and a new Pod would not start."
          cure: >-
            Run `outfall status` in a proxy, which names the mistake. Mend it before any Pod restarts, since a
            new Pod has no last good config.

      # A proxy whose data plane cannot be read answers, but leaves out what the other alerts need.
      - alert: OutfallMetricsMissing
        expr: |
          group by (namespace, release, group, pod) (
              (up{job="outfall"} unless outfall_flows{job="outfall"})
            or
              up{job=~"outfall|outfall-api-proxy"} == 0
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A proxy gives no traffic metrics.
          description: "{{ $labels.pod }} cannot be scraped or cannot read its counters, so the other alerts miss it."
          cure: >-
            Check that the Pod runs, and read its log. If it is well, let Prometheus in by
            `networkPolicy.monitoringFrom` or the nodes' firewall, and check that the scrape sends the Pod's UID
            as its key.

      - alert: OutfallAddressHasNoOwner
        expr: sum by (namespace, release, group, address) (outfall_address_owner{job="outfall"}) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A floating address has no owner.
          description: "No proxy that can be scraped owns {{ $labels.address }}."
          cure: >-
            Run `outfall status` on each member, which names its problem, such as a link that is down. If
            OutfallMetricsMissing fires too, the owner may only be hidden from Prometheus.

      # The members are scraped at different moments, so a move can look like this for one interval.
      - alert: OutfallAddressHasTwoOwners
        expr: sum by (namespace, release, group, address) (outfall_address_owner{job="outfall"}) > 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A floating address has more than one owner.
          description: "{{ $value }} proxies own {{ $labels.address }}, so they do not hear each other."
          cure: >-
            Open `floating.port`, which is 9005 by default, between the members for UDP and TCP. On plain hosts,
            also compare their key files.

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
          cure: >-
            Bring a second member back. If one runs, open `floating.port` between the members for TCP, and see
            what `outfall status` says on it.

      - alert: OutfallReplicationLags
        expr: max by (namespace, release, group) (outfall_replication_lag_seconds{job="outfall"}) > 0.5
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A standby learns of new flows late.
          description: "A crash would lose the connections of the last {{ $value | humanizeDuration }}."
          cure: >-
            Look for packet loss between the members, and for a member that is short of processor time.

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
          cure: >-
            For `key`, give the members the same key file. For `stranger`, add the sender to `members` or stop
            it. For `version`, finish the upgrade. For `replay` and `malformed`, find what else sends to
            `floating.port`.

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
          cure: >-
            The members' logs say why each move was made. Look for packet loss between them and for a member
            that stalls. On plain hosts you can raise `floating.interval`.

      - alert: OutfallAgentDown
        expr: group by (namespace, release, node) (up{job="outfall-agent"} == 0)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A node's agent does not answer.
          description: "On {{ $labels.node }}, policies stand still, and new Pods of namespaces with policies cannot start."
          cure: >-
            Read the log of that node's agent. If it runs well, open `agent.port` to Prometheus in the node's
            firewall.

      - alert: OutfallPodsNotCaptured
        expr: max by (namespace, release, node, state) (outfall_agent_pods{job="outfall-agent", state=~"failed|not_found"}) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Some Pods may bypass their policies.
          description: "The agent of {{ $labels.node }} has not captured {{ $value }} of its Pods: {{ $labels.state }}."
          cure: >-
            The log of that node's agent names each Pod and the cause. Delete the Pod, since the CNI plugin
            holds its successor back until it is captured.

      - alert: OutfallAgentNotReady
        expr: group by (namespace, release, node) (outfall_agent_ready{job="outfall-agent"} == 0)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A node's agent runs, but cannot do its work.
          description: "On {{ $labels.node }}, the CNI plugin is not installed or no plan is in force, so Pods may wait or bypass their policies."
          cure: >-
            Read the log of that node's agent, which names the cause. Check that `agent.cni.confDir` is right,
            that the network plugin's config is valid, and that the agent can reach the API.

      - alert: OutfallCniConfigRewritten
        expr: sum by (namespace, release, node) (increase(outfall_agent_cni_repairs_total{job="outfall-agent"}[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Another program has changed a node's CNI config.
          description: "The agent of {{ $labels.node }} had to write its CNI config again in the last 15 minutes."
          cure: >-
            After an upgrade of the network plugin, nothing need be done. Otherwise find the program that
            removes the agent's file, since a Pod that starts at that moment is not held back. For Cilium, set
            `cni.exclusive=false`.

      - alert: OutfallPolicyUnreadable
        expr: max by (namespace, release) (outfall_agent_unreadable_policies{job="outfall-agent"}) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The agents cannot read a policy.
          description: "The agents cannot read {{ $value }} of the policies, and refuse their Pods those destinations."
          cure: >-
            An agent's log names the policy. A newer release has stored it, so upgrade the agents, or take the
            new setting out of the policy.

      - alert: OutfallTunnelDropsPackets
        expr: |
          sum by (namespace, release, group, reason) (
            increase(outfall_drops_total{job="outfall", reason=~"bad_seal|clock_skew"}[5m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: A group drops packets that come through the tunnel.
          description: "Group {{ $labels.group }} dropped wrapped packets in the last 5 minutes: {{ $labels.reason }}."
          cure: >-
            For `clock_skew`, set the nodes' clocks, which must agree within 30 seconds. For `bad_seal`, check
            that the operator runs and the agents are ready, so that they have the group's key. If they do,
            something else sends to UDP port 9008.

      # The reason is left out, so that a changing one does not restart the wait. A group that is
      # down raises no alert for each of its resources.
      - alert: OutfallResourceNotReady
        expr: |
          group by (namespace, release, group, kind, resource_namespace, name) (
            outfall_resource_ready{job="outfall-operator", kind!="ProxyGroup"} == 0
          )
          unless on (namespace, release, group)
            outfall_group_proxies{job="outfall-operator", state="ready"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A Service or a policy is not ready.
          description: "{{ $labels.kind }} {{ with $labels.resource_namespace }}{{ . }}/{{ end }}{{ $labels.name }} has not been ready for 10 minutes."
          cure: >-
            Run `kubectl describe` on the resource. Its Ready condition gives the cause and the cure.

      - alert: OutfallGroupDown
        expr: max by (namespace, release, group) (outfall_group_proxies{job="outfall-operator", state="ready"}) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A group has no ready proxy.
          description: "No proxy of group {{ $labels.group }} is ready, so its clients cannot connect."
          cure: >-
            Run `kubectl describe proxygroup` on it, and then describe its Pods, to see why they do not run or
            are not ready.

      # A roll lasts as long as its drains do.
      - alert: OutfallGroupNotReady
        expr: |
          group by (namespace, release, group) (
            outfall_resource_ready{job="outfall-operator", kind="ProxyGroup", reason!="Progressing"} == 0
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A group is not ready.
          description: "Group {{ $labels.group }} has not been ready for 10 minutes, and not because of a roll that goes on."
          cure: >-
            Run `kubectl describe proxygroup` on it. Its Ready condition gives the cause.

      - alert: OutfallGroupLacksProxies
        expr: |
          (
              max by (namespace, release, group) (outfall_group_proxies{job="outfall-operator", state="desired"})
            - max by (namespace, release, group) (outfall_group_proxies{job="outfall-operator", state="ready"} > 0)
          ) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: A group has fewer ready proxies than it should.
          description: "Group {{ $labels.group }} has lacked {{ $value }} of its proxies for 30 minutes."
          cure: >-
            Describe the group's Pods, and look for one that cannot be scheduled or is not ready. A very long
            drain looks the same, and so does a cordoned node under `perNode`.

      # The long window keeps it firing when the operator has no Pod at all.
      - alert: OutfallOperatorDown
        expr: |
          group by (namespace, release) (last_over_time(up{job="outfall-operator"}[1d]))
          unless on (namespace, release)
            outfall_operator_leader{job="outfall-operator"} == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No operator is at work.
          description: "No operator that can be scraped leads, so edits wait, and the alerts on groups and resources are silent."
          cure: >-
            Check that the operator's Deployment has Pods, and read their logs. If one of them leads, let
            Prometheus reach `operator.port`.

      # A workload that the API has found invalid is offered again only every 5 minutes.
      - alert: OutfallOperatorFailing
        expr: |
          group by (namespace, release, kind) (
              increase(outfall_operator_writes_total{job="outfall-operator", result="error"}[10m]) > 0
            or
              increase(outfall_operator_watch_errors_total{job="outfall-operator"}[10m]) > 0
          )
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: The operator's requests to the API keep failing.
          description: "The operator keeps failing to write or watch objects of kind {{ $labels.kind }}."
          cure: >-
            The operator's log has the API's answer. Look for a quota or an admission policy that refuses its
            objects, and for a changed role or CRD.

      - alert: OutfallApiCertificateExpires
        expr: |
          min by (namespace, release, group) (
            outfall_api_certificate_expiry_timestamp_seconds{job="outfall-api-proxy"}
          ) - time() < 7 * 24 * 3600
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The certificate of an API proxy ends within a week.
          description: "The certificate of group {{ $labels.group }} ends within a week, or has ended."
          cure: >-
            Renew the Secret that the group's `tlsSecret` names. If it names none, the operator should have
            renewed the certificate, so read its log.

      - alert: OutfallApiRequestsFail
        expr: |
          (
              sum by (namespace, release, group) (rate(outfall_api_requests_total{job="outfall-api-proxy", code=~"5.."}[5m]))
            / sum by (namespace, release, group) (rate(outfall_api_requests_total{job="outfall-api-proxy"}[5m]))
          ) > 0.1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: An API proxy answers many requests with an error.
          description: "Over a tenth of the requests to group {{ $labels.group }} get a 5xx status."
          cure: >-
            Check that the API server is well and that the group's Pods can reach it. Their audit log has each
            request's status.

      - alert: OutfallWitnessDown
        expr: group by (namespace, release, node) (up{job="outfall-witness"} == 0)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A node's witness does not answer.
          description: "Drains cannot learn whether {{ $labels.node }} has let go of a proxy, so they take longer and prove less."
          cure: >-
            Check that the witness's Pod on that node runs, and read its log. If it is well, let Prometheus
            reach `witness.port`.
