{{- if ((.Values.monitoring).serviceMonitor).enabled }}
{{- $monitor := .Values.monitoring.serviceMonitor }}
{{- $monitors := list }}
{{- range $component, $name := dict "operator" "outfall.operatorName" "agent" "outfall.agentName" "witness" "outfall.witnessName" }}
  {{- if (index $.Values $component).enabled }}
    {{- $selector := set (include "outfall.selectorLabels" $ | fromYaml) "app.kubernetes.io/component" $component }}
    {{- $monitors = append $monitors (dict "component" $component "name" (include $name $) "selector" (dict "matchLabels" $selector)) }}
  {{- end }}
{{- end }}
{{- if (.Values.operator).enabled }}
  {{- /* The proxies of the operator's groups, which no Service of the chart selects. */}}
  {{- $selector := dict
    "matchLabels" (dict "app.kubernetes.io/component" "proxy")
    "matchExpressions" (list (dict "key" "outfall.dev/group" "operator" "Exists")) }}
  {{- $monitors = append $monitors (dict "component" "proxy" "name" (include "outfall.groupsName" .) "selector" $selector) }}
{{- end }}
{{- range $monitors }}
{{- $labels := set (include "outfall.labelsWith" (list $ $monitor.labels) | fromYaml) "app.kubernetes.io/component" .component }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ quote .name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector: {{- toYaml .selector | nindent 4 }}
  podMetricsEndpoints:
    - port: {{ eq .component "witness" | ternary "witness" "http" }}
      interval: {{ $monitor.interval | default "15s" | quote }}
      relabelings:
        - {action: replace, targetLabel: release, replacement: {{ $.Release.Name | quote }}}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        {{- if eq .component "proxy" }}
        {{- /* A class's extra container may have a port of the same name. */}}
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: proxy}
        - {action: replace, targetLabel: group, sourceLabels: [__meta_kubernetes_pod_label_outfall_dev_group]}
        {{- /* An API proxy has no flow table, and so other metrics and a job of its own. */}}
        - {action: replace, targetLabel: job, replacement: outfall-api-proxy}
        - {action: replace, targetLabel: job, replacement: outfall, sourceLabels: [__meta_kubernetes_pod_annotationpresent_outfall_flows], regex: "true"}
        {{- /* A proxy shows its Services only to a caller that knows its Pod's UID. */}}
        - {action: replace, targetLabel: __param_key, sourceLabels: [job, __meta_kubernetes_pod_uid], regex: "outfall;(.+)"}
        {{- else }}
        - {action: replace, targetLabel: job, replacement: outfall-{{ .component }}}
        {{- end }}
{{- end }}
{{- end }}
