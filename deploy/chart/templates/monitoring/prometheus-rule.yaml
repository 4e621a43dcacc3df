{{- if ((.Values.monitoring).prometheusRule).enabled }}
{{- $options := .Values.monitoring.prometheusRule }}
{{- /* Narrowed to this release, or two releases would each raise the other's alerts too. */}}
{{- $narrow := printf "${0}, namespace=%q, release=%q" .Release.Namespace .Release.Name }}
{{- $text := regexReplaceAll `job=~?"outfall[a-z|-]*"` (.Files.Get "files/alerts.yaml") $narrow }}
{{- $group := (fromYaml $text).groups | first }}
{{- /* The jobs of the parts that this release does not run. */}}
{{- $absent := list }}
{{- range $part, $switch := dict "operator" "operator" "api-proxy" "operator" "agent" "agent" "witness" "witness" }}
  {{- if not (index $.Values $switch).enabled }}{{ $absent = append $absent $part }}{{ end }}
{{- end }}
{{- $ofAbsent := printf `job="outfall-(%s)"` (join "|" $absent) }}
{{- $names := list }}
{{- $rules := list }}
{{- range $group.rules }}
  {{- $names = append $names .alert }}
  {{- if not (or (has .alert $options.without) (regexMatch $ofAbsent .expr)) }}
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
