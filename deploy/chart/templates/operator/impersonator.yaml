{{- if (.Values.operator).enabled }}
{{- $isAllowed := (.Values.operator.apiProxy).allowImpersonation }}
{{- $name := include "outfall.impersonatorName" . }}
{{- $groups := include "outfall.groupsName" . }}
{{- $namespace := .Release.Namespace }}
{{- $shared := dict "labels" (include "outfall.operatorLabels" . | fromYaml) "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- $own := printf "%s:%s" $name $namespace }}
{{- /* The account outlives the release, as the groups do. So the role is always there, and is emptied to take the right back. */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- merge (dict "name" $own) $shared | toYaml | nindent 2 }}
{{- if not $isAllowed }}
rules: []
{{- else }}
rules:
  # serviceaccounts only takes effect for a name that a group lists in allowSystem.
  - apiGroups: [""]
    resources: [users, groups, serviceaccounts]
    verbs: [impersonate]
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- merge (dict "name" $name "namespace" $namespace) $shared | toYaml | nindent 2 }}
{{- /* Beside its own role, those that every group's drain needs. */}}
{{- range list
  (list "ClusterRole" $own (dict "name" $own))
  (list "ClusterRole" (printf "%s:%s" $groups $namespace) (dict "name" (printf "%s:drain" $own)))
  (list "Role" $groups (dict "name" $name "namespace" $namespace)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ first . }}Binding
metadata: {{- merge (last .) $shared | toYaml | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ first . }}, name: {{ index . 1 | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $name }}, namespace: {{ quote $namespace }}}
{{- end }}
{{- end }}
{{- end }}
