{{- define "outfall.name" -}}
{{- /* The alias of a subchart may have capitals and underscores. */ -}}
{{- .Values.nameOverride | default (.Chart.Name | lower | replace "_" "-") -}}
{{- end -}}

{{- define "outfall.fullname" -}}
{{- $name := include "outfall.name" . -}}
{{- $full := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) -}}
{{- .Values.fullnameOverride | default $full | trunc 63 | trimAll "-." -}}
{{- end -}}

{{- define "outfall.witnessName" -}}
{{- printf "%s-witness" (include "outfall.fullname" . | trunc 55 | trimAll "-.") -}}
{{- end -}}

{{/* Takes the root and a suffix. Unlike a release's, a Service's name has no dot and begins with a letter. */}}
{{- define "outfall.serviceName" -}}
{{- $name := regexReplaceAll "^([0-9])" (include "outfall.fullname" (first .) | replace "." "-") "o${1}" -}}
{{- printf "%s-%s" ($name | trunc (sub 62 (len (last .)) | int) | trimAll "-") (last .) -}}
{{- end -}}

{{- define "outfall.markerName" -}}
{{- include "outfall.serviceName" (list . "marker") -}}
{{- end -}}

{{/*
Takes the root and a name, and gives one for an object of the whole cluster. A namespace has no dot,
so no two releases share it. Kubernetes keeps the prefix "system-" to itself.
*/}}
{{- define "outfall.clusterName" -}}
{{- regexReplaceAll "^system-" (printf "%s.%s" (last .) (first .).Release.Namespace) "outfall-system-" -}}
{{- end -}}

{{- define "outfall.serviceAccountName" -}}
{{- $account := .Values.serviceAccount -}}
{{- $account.name | default (ternary (include "outfall.fullname" .) "default" $account.create) -}}
{{- end -}}

{{/* That of the release's own proxies, if they have one. */}}
{{- define "outfall.priorityClassName" -}}
{{- if .Values.priorityClassName -}}
  {{- .Values.priorityClassName -}}
{{- else if and (include "outfall.hasProxies" .) (include "outfall.isClusterWide" .) -}}
  {{- include "outfall.clusterName" (list . (include "outfall.fullname" .)) -}}
{{- end -}}
{{- end -}}

{{/*
What a proxy drops from its Pod to leave its Services. No workload selects by it, and the Pods of
every version of the chart have it, so an upgrade takes none of them out of a Service.
*/}}
{{- define "outfall.servingLabel" -}}
app.kubernetes.io/managed-by
{{- end -}}

{{- define "outfall.selectorLabels" -}}
app.kubernetes.io/name: {{ include "outfall.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: proxy
{{- end -}}

{{- define "outfall.labels" -}}
{{- include "outfall.labelsWith" (list . dict) -}}
{{- end -}}

{{/* Takes the root and more labels. The chart's own win, since selectors depend on them. */}}
{{- define "outfall.labelsWith" -}}
{{- $root := first . -}}
{{- $own := include "outfall.selectorLabels" $root | fromYaml -}}
{{- $_ := set $own "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ = set $own "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- $_ = set $own "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" | trunc 63 | trimAll "-._") -}}
{{- mergeOverwrite dict ($root.Values.commonLabels | default dict) (last . | default dict) $own | toYaml -}}
{{- end -}}

{{/* The metadata of an object that is named after the release. */}}
{{- define "outfall.metadata" -}}
name: {{ include "outfall.fullname" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "outfall.labels" . | nindent 2 }}
{{- end -}}
