{{- if ((.Values.monitoring).prometheusRule).enabled }}
{{- $options := .Values.monitoring.prometheusRule }}
{{- /* Narrowed to this release, or two releases would each raise the other's alerts too. */}}
{{- $job := `job="outfall"` }}
{{- $narrow := printf "%s, namespace=%q, release=%q" $job .Release.Namespace .Release.Name }}
{{- $group := (.Files.Get "files/alerts.yaml" | replace $job $narrow | fromYaml).groups | first }}
{{- $names := list }}
{{- $rules := list }}
{{- range $group.rules }}
  {{- $names = append $names .alert }}
  {{- if not (has .alert $options.without) }}
    {{- $rules = append $rules . }}
  {{- end }}
{{- end }}
{{- range $options.without }}
  {{- if not (has . $names) }}
    {{- fail (printf "monitoring.prometheusRule.without: %q is not one of %s" . (join ", " $names)) }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "outfall.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outfall.labelsWith" (list . $options.labels) | nindent 4 }}
spec:
  groups: {{- set $group "rules" $rules | list | toYaml | nindent 4 }}
{{- end }}
