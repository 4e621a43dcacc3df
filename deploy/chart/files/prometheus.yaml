# A config for a Prometheus that runs without its operator, and may list and watch Pods. It gives
# the labels that alerts.yaml and dashboard.json select, as the chart's monitors do.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: outfall
    scrape_interval: 15s
    # Finding Pods, and not Services, scrapes each one once and until it exits.
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/name=outfall
    relabel_configs:
      - action: keep
        source_labels: [__meta_kubernetes_pod_container_name, __meta_kubernetes_pod_container_port_name]
        regex: (proxy|operator|agent);http|witness;witness
      - {action: drop, source_labels: [__meta_kubernetes_pod_phase], regex: Succeeded|Failed}
      - {target_label: namespace, source_labels: [__meta_kubernetes_namespace]}
      - {target_label: release, source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance]}
      - {target_label: group, source_labels: [__meta_kubernetes_pod_label_outfall_dev_group]}
      - {target_label: pod, source_labels: [__meta_kubernetes_pod_name]}
      - {target_label: node, source_labels: [__meta_kubernetes_pod_node_name]}
      - target_label: job
        source_labels: [__meta_kubernetes_pod_container_name]
        regex: (operator|agent|witness)
        replacement: outfall-$1
      # A group's Pod with no flow table is an API proxy.
      - target_label: job
        source_labels: [group, __meta_kubernetes_pod_annotationpresent_outfall_flows]
        regex: .+;
        replacement: outfall-api-proxy
      # A proxy shows its Services only to a caller that knows its Pod's UID.
      - {target_label: __param_key, source_labels: [job, __meta_kubernetes_pod_uid], regex: outfall;(.+)}
