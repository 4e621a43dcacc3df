{{- if include "outfall.hasProxies" . }}
{{- $services := list }}
{{- range (include "outfall.services" . | fromJson).services }}
  {{- $ports := list }}
  {{- range .ports }}
    {{- $ports = append $ports (pick . "protocol" "listenPort" "targetPort") }}
  {{- end }}
  {{- $services = append $services (set (omit . "service" "healthPort") "ports" $ports) }}
{{- end }}
{{- range $section, $times := pick .Values "drain" "timeouts" }}
  {{- range $key, $time := $times }}
    {{- $_ := include "outfall.seconds" (list (printf "%s.%s" $section $key) $time) }}
  {{- end }}
{{- end }}
{{- $config := pick .Values "drain" "limits" "timeouts" }}
{{- $_ := set $config "version" "v1" }}
{{- $text := set $config "services" $services | toYaml | printf "%s\n" }}
{{- if gt (len $text) 1048576 }}
  {{- fail (printf "services: the config takes %d bytes, and a ConfigMap holds only 1 MiB (1048576); split the Services over several releases" (len $text)) }}
{{- end }}
{{- /* Here and not with an entry's other checks, which run for several templates: the lists can be long. */}}
{{- range $service := $services }}
  {{- range .allowFrom }}
    {{- with include "outfall.networkFault" . }}{{ fail (printf "services: %q: allowFrom: %s" $service.name .) }}{{ end }}
  {{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "outfall.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- trim $text | nindent 4 }}
{{- end }}
