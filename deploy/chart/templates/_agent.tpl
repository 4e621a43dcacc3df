{{- define "outfall.agentName" -}}
{{- printf "%s-agent" (include "outfall.fullname" . | trunc 57 | trimAll "-.") -}}
{{- end -}}

{{/* The operator writes it under this name. */}}
{{- define "outfall.agentKeysName" -}}
outfall-agent-keys
{{- end -}}

{{- define "outfall.agentSelector" -}}
{{- set (include "outfall.selectorLabels" . | fromYaml) "app.kubernetes.io/component" "agent" | toYaml -}}
{{- end -}}

{{- define "outfall.agentLabels" -}}
{{- set (include "outfall.labels" . | fromYaml) "app.kubernetes.io/component" "agent" | toYaml -}}
{{- end -}}
