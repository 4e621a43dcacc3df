{{- if include "outfall.hasProxies" . }}
{{- $services := list }}
{{- range (include "outfall.services" . | fromJson).services }}
  {{- $ports := list }}
  {{- range .ports }}
    {{- $ports = append $ports (pick . "protocol" "listenPort" "targetPort") }}
  {{- end }}
  {{- $services = append $services (set (omit . "service" "healthPort") "ports" $ports) }}
{{- end }}
{{- $config := pick .Values "drain" "limits" "timeouts" }}
{{- $_ := set $config "version" "v1" }}
{{- $text := set $config "services" $services | toYaml | printf "%s\n" }}
{{- if gt (len $text) 1048576 }}
  {{- fail (printf "services: the config takes %d bytes, and a ConfigMap holds only 1 MiB (1048576); split the Services over several releases" (len $text)) }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "outfall.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- trim $text | nindent 4 }}
{{- end }}
