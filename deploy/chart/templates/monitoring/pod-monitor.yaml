{{- if and (.Values.operator).enabled ((.Values.monitoring).serviceMonitor).enabled }}
{{- $monitor := .Values.monitoring.serviceMonitor }}
{{- /* The proxies of the operator's groups, which no Service of the chart selects. */}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ printf "%s-groups" (include "outfall.fullname" .) | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outfall.labelsWith" (list . $monitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: proxy}
    matchExpressions: [{key: outfall.dev/group, operator: Exists}]
  podMetricsEndpoints:
    - port: http
      interval: {{ $monitor.interval | default "15s" | quote }}
      relabelings:
        {{- /* An API proxy has no flow table, and none of the metrics that the alerts read. */}}
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_annotationpresent_outfall_flows], regex: "true"}
        - {action: replace, targetLabel: job, replacement: outfall}
        - {action: replace, targetLabel: release, replacement: {{ .Release.Name | quote }}}
        - {action: replace, targetLabel: group, sourceLabels: [__meta_kubernetes_pod_label_outfall_dev_group]}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        - {action: replace, targetLabel: __param_key, sourceLabels: [__meta_kubernetes_pod_uid]}
{{- end }}
