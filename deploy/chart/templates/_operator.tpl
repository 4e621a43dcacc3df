{{- define "outfall.operatorName" -}}
{{- printf "%s-operator" (include "outfall.fullname" . | trunc 54 | trimAll "-.") -}}
{{- end -}}

{{/* The account of all groups' Pods, and its roles. */}}
{{- define "outfall.groupsName" -}}
{{- printf "%s-groups" (include "outfall.fullname" . | trunc 56 | trimAll "-.") -}}
{{- end -}}

{{- define "outfall.groupsPriorityClassName" -}}
{{- if (.Values.operator).enabled -}}
  {{- include "outfall.clusterName" (list . (include "outfall.groupsName" .)) -}}
{{- end -}}
{{- end -}}

{{/* The account of API proxies in mode auth, which nothing else may share. */}}
{{- define "outfall.impersonatorName" -}}
{{- $name := printf "%s-impersonator" (include "outfall.fullname" . | trunc 50 | trimAll "-.") -}}
{{- if has $name (list (include "outfall.fullname" .) (include "outfall.serviceAccountName" .)) -}}
  {{- fail (printf "serviceAccount.name: %s is the account that may impersonate; choose another name" $name) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "outfall.operatorSelector" -}}
{{- set (include "outfall.selectorLabels" . | fromYaml) "app.kubernetes.io/component" "operator" | toYaml -}}
{{- end -}}

{{- define "outfall.operatorLabels" -}}
{{- set (include "outfall.labels" . | fromYaml) "app.kubernetes.io/component" "operator" | toYaml -}}
{{- end -}}

{{/*
Takes the root, a name and metadata. It makes an account of that name, and binds it to the Role
and the ClusterRole of that name.
*/}}
{{- define "outfall.boundAccount" -}}
{{- $root := first . -}}
{{- $name := index . 1 -}}
{{- $namespace := $root.Release.Namespace -}}
{{- $shared := merge dict (last .) (dict "labels" (include "outfall.operatorLabels" $root | fromYaml)) -}}
{{- $local := merge (dict "name" $name "namespace" $namespace) $shared -}}
{{- $global := merge (dict "name" (printf "%s:%s" $name $namespace)) $shared -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $local | nindent 2 }}
{{- range $kind, $metadata := dict "Role" $local "ClusterRole" $global }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $metadata.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $name }}, namespace: {{ quote $namespace }}}
{{- end }}
{{- end -}}
