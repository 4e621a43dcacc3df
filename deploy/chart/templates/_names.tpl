{{- define "outfall.name" -}}
{{- .Values.nameOverride | default .Chart.Name -}}
{{- end -}}

{{- define "outfall.fullname" -}}
{{- $name := include "outfall.name" . -}}
{{- $full := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) -}}
{{- .Values.fullnameOverride | default $full | trunc 63 | trimAll "-." -}}
{{- end -}}

{{- define "outfall.witnessName" -}}
{{- printf "%s-witness" (include "outfall.fullname" . | trunc 55 | trimAll "-.") -}}
{{- end -}}

{{/* Unlike a release's, a Service's name has no dot and begins with a letter. */}}
{{- define "outfall.markerName" -}}
{{- $name := regexReplaceAll "^([0-9])" (include "outfall.fullname" . | replace "." "-") "o${1}" -}}
{{- printf "%s-marker" ($name | trunc 56 | trimAll "-") -}}
{{- end -}}

{{- define "outfall.serviceAccountName" -}}
{{- $account := .Values.serviceAccount -}}
{{- $account.name | default (ternary (include "outfall.fullname" .) "default" $account.create) -}}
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
