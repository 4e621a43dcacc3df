{{- if and (.Values.agent).enabled ((.Values.monitoring).serviceMonitor).enabled }}
{{- $monitor := .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "outfall.agentName" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- mergeOverwrite dict ($monitor.labels | default dict) (include "outfall.agentLabels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "outfall.agentSelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ $monitor.interval | default "15s" | quote }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: outfall-agent}
        - {action: replace, targetLabel: release, replacement: {{ .Release.Name | quote }}}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
