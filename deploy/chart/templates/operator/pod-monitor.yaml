{{- if and (.Values.operator).enabled ((.Values.monitoring).serviceMonitor).enabled }}
{{- $monitor := .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "outfall.operatorName" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- mergeOverwrite dict ($monitor.labels | default dict) (include "outfall.operatorLabels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "outfall.operatorSelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ $monitor.interval | default "15s" | quote }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: outfall-operator}
{{- end }}
