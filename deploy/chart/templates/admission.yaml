{{- if and (include "outfall.hasProxies" .) (include "outfall.hasAdmission" .) }}
{{- $policies := dict }}
{{- if (.Values.witness).enabled }}{{ $_ := set $policies "marker" "outfall.markerPolicy" }}{{ end }}
{{- if include "outfall.shedsByLabel" . }}{{ $_ := set $policies "label" "outfall.labelPolicy" }}{{ end }}
{{- range $suffix, $template := $policies }}
{{- $name := include "outfall.clusterName" (list $ (printf "%s.%s" (include "outfall.fullname" $) $suffix)) }}
{{- $metadata := dict "name" $name "labels" (include "outfall.labels" $ | fromYaml) }}
---
{{ include $template (dict "root" $ "metadata" $metadata "accounts" (list (include "outfall.serviceAccountName" $))) }}
{{- end }}
{{- end }}
