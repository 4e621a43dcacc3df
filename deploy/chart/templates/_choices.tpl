{{/* What the chart decides where a value leaves it open. Each gives text for yes, and nothing for no. */}}

{{/* Whether the release has proxies of its own. */}}
{{- define "outfall.hasProxies" -}}
{{- $enabled := (.Values.proxies).enabled -}}
{{- if kindIs "invalid" $enabled -}}
  {{- if or .Values.services (not (.Values.operator).enabled) }}true{{ end -}}
{{- else if $enabled -}}
  true
{{- else if .Values.services -}}
  {{- fail "proxies.enabled: nothing would serve `services`; leave it on, or make each entry an EgressService" -}}
{{- else if not (.Values.operator).enabled -}}
  {{- fail "proxies.enabled: the release would have no proxy at all; leave it on, or set operator.enabled" -}}
{{- end -}}
{{- end -}}

{{/* Not by default, since `kubectl drain` and autoscalers remove a node without waiting for one. */}}
{{- define "outfall.isDaemonSet" -}}
{{- if or (eq (toString .Values.kind) "DaemonSet") (and .Values.hostNetwork (not .Values.kind)) }}true{{ end -}}
{{- end -}}

{{/* Whether the proxies get a ClusterRole, and so whoever installs may make objects of the whole cluster. */}}
{{- define "outfall.isClusterWide" -}}
{{- if and .Values.rbac.create .Values.rbac.nodes }}true{{ end -}}
{{- end -}}

{{/* Whether an admission policy can narrow the proxies' rights. */}}
{{- define "outfall.hasAdmission" -}}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}{{ include "outfall.isClusterWide" . }}{{ end -}}
{{- end -}}

{{/*
Whether a proxy on a cordoned node leaves its Services by dropping a label. By turning unready it
would fail `helm upgrade --wait`, and stall the DaemonSet's roll.
*/}}
{{- define "outfall.shedsByLabel" -}}
{{- if include "outfall.isDaemonSet" . }}{{ include "outfall.hasAdmission" . }}{{ end -}}
{{- end -}}
