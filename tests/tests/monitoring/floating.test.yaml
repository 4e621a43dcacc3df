# For `promtool test rules`. The first test's series also feed the dashboard's queries.
rule_files: [alerts.yaml]
evaluation_interval: 15s
tests:
  - name: a group that moves as planned raises nothing
    interval: 15s
    input_series:
      - {series: 'outfall_address_owner{job="outfall", group="g", pod="a", address="192.0.2.50"}', values: 1x10 0x69}
      - {series: 'outfall_address_owner{job="outfall", group="g", pod="b", address="192.0.2.50"}', values: 0x9 1x70}
      - {series: 'outfall_address_standby{job="outfall", group="g", pod="a", address="192.0.2.50"}', values: 0x10 1x69}
      - {series: 'outfall_replication_in_sync{job="outfall", group="g", pod="a"}', values: 1x9 0 1x69}
      - {series: 'outfall_replication_in_sync{job="outfall", group="g", pod="b"}', values: 1x9 0 1x69}
      - {series: 'outfall_replication_lag_seconds{job="outfall", group="g", pod="b"}', values: 0.001x9 2 0.001x69}
      - {series: 'outfall_address_moves_total{job="outfall", group="g", pod="b", reason="drain"}', values: 0x9 5x70}
      - {series: 'outfall_floating_rejected_total{job="outfall", group="g", pod="b", reason="replay"}', values: 0x9 3x70}
    alert_rule_test:
      - {alertname: OutfallAddressHasNoOwner, eval_time: 15m, exp_alerts: []}
      - {alertname: OutfallAddressHasTwoOwners, eval_time: 150s, exp_alerts: []}
      - {alertname: OutfallNoStandbyInSync, eval_time: 150s, exp_alerts: []}
      - {alertname: OutfallReplicationLags, eval_time: 150s, exp_alerts: []}
      - {alertname: OutfallMemberMessagesRejected, eval_time: 5m, exp_alerts: []}
      - {alertname: OutfallAddressesMoveOften, eval_time: 15m, exp_alerts: []}

  - name: owners are counted for each group and address
    interval: 15s
    input_series:
      - {series: 'outfall_address_owner{job="outfall", group="orphan", pod="a", address="192.0.2.50"}', values: 1 stale}
      - {series: 'outfall_address_owner{job="outfall", group="orphan", pod="b", address="192.0.2.50"}', values: 0x20}
      - {series: 'outfall_address_owner{job="outfall", group="split", pod="c", address="192.0.2.50"}', values: 1x20}
      - {series: 'outfall_address_owner{job="outfall", group="split", pod="d", address="192.0.2.50"}', values: 1x20}
      - {series: 'outfall_address_owner{job="outfall", group="dual", pod="e", address="192.0.2.50"}', values: 1x20}
      - {series: 'outfall_address_owner{job="outfall", group="dual", pod="e", address="2001:db8::50"}', values: 1x20}
    alert_rule_test:
      - {alertname: OutfallAddressHasNoOwner, eval_time: 1m, exp_alerts: []}
      - {alertname: OutfallAddressHasNoOwner, eval_time: 75s, exp_alerts: [{
          exp_labels: {severity: critical, group: orphan, address: 192.0.2.50},
          exp_annotations: {
            summary: A floating address has no owner.,
            description: No proxy that can be scraped owns 192.0.2.50.}}]}
      - {alertname: OutfallAddressHasTwoOwners, eval_time: 2m, exp_alerts: [{
          exp_labels: {severity: critical, group: split, address: 192.0.2.50},
          exp_annotations: {
            summary: A floating address has more than one owner.,
            description: "2 proxies own 192.0.2.50, so they do not hear each other."}}]}

  - name: only the owner says whether its standby is in sync
    interval: 15s
    input_series:
      - {series: 'outfall_address_owner{job="outfall", group="alone", pod="a", address="192.0.2.50"}', values: 1x30}
      - {series: 'outfall_address_owner{job="outfall", group="alone", pod="a", address="2001:db8::50"}', values: 1x30}
      - {series: 'outfall_replication_in_sync{job="outfall", group="alone", pod="a"}', values: 0x30}
      - {series: 'outfall_address_owner{job="outfall", group="well", pod="b", address="192.0.2.60"}', values: 1x30}
      - {series: 'outfall_replication_in_sync{job="outfall", group="well", pod="b"}', values: 1x30}
      - {series: 'outfall_address_owner{job="outfall", group="well", pod="unlisted", address="192.0.2.60"}', values: 0x30}
      - {series: 'outfall_replication_in_sync{job="outfall", group="well", pod="unlisted"}', values: 0x30}
    alert_rule_test:
      - {alertname: OutfallNoStandbyInSync, eval_time: 5m, exp_alerts: [{
          exp_labels: {severity: warning, group: alone},
          exp_annotations: {
            summary: The owner of floating addresses has no standby with its flows.,
            description: "If the owner's node fails now, its connections are lost."}}]}

  - name: lag and rejections fire when they last
    interval: 15s
    input_series:
      - {series: 'outfall_replication_lag_seconds{job="outfall", group="slow", pod="a"}', values: 2x60}
      - {series: 'outfall_replication_lag_seconds{job="outfall", group="well", pod="b"}', values: 0.4x60}
      - {series: 'outfall_floating_rejected_total{job="outfall", group="slow", pod="a", reason="key"}', values: 0+150x60}
      - {series: 'outfall_floating_rejected_total{job="outfall", group="well", pod="b", reason="stranger"}', values: 0 9x59}
    alert_rule_test:
      - {alertname: OutfallReplicationLags, eval_time: 2m, exp_alerts: [{
          exp_labels: {severity: warning, group: slow},
          exp_annotations: {
            summary: A standby learns of new flows late.,
            description: A crash would lose the connections of the last 2s.}}]}
      - {alertname: OutfallMemberMessagesRejected, eval_time: 11m, exp_alerts: [{
          exp_labels: {severity: warning, group: slow, reason: key},
          exp_annotations: {
            summary: Members keep rejecting heartbeats or replication.,
            description: "Messages to the members have been ignored for 10 minutes: key."}}]}

  - name: the third takeover in half an hour fires, whichever members took over
    interval: 1m
    input_series:
      - {series: 'outfall_address_moves_total{job="outfall", group="g", pod="a", reason="failover"}', values: 0x30 1x9 2x40}
      - {series: 'outfall_address_moves_total{job="outfall", group="g", pod="b", reason="failover"}', values: 0x35 1x45}
    alert_rule_test:
      - {alertname: OutfallAddressesMoveOften, eval_time: 40m, exp_alerts: []}
      - {alertname: OutfallAddressesMoveOften, eval_time: 42m, exp_alerts: [{
          exp_labels: {severity: warning, group: g},
          exp_annotations: {
            summary: Floating addresses keep moving unplanned.,
            description: They were taken over three times or more in the last 30 minutes.}}]}
      - {alertname: OutfallAddressesMoveOften, eval_time: 65m, exp_alerts: []}
