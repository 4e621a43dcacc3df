{{- if ((.Values.monitoring).dashboard).enabled }}
{{- $options := .Values.monitoring.dashboard }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-dashboard" (include "outfall.fullname" .) | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outfall.labelsWith" (list . $options.labels) | nindent 4 }}
  {{- with $options.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  outfall.json: | {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
