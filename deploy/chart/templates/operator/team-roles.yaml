{{- if (.Values.operator).enabled }}
{{- $prefix := include "outfall.fullname" . }}
{{- $read := list "get" "list" "watch" }}
{{- $write := concat $read (list "create" "update" "patch" "delete" "deletecollection") }}
{{- /* No role has a status: the agents act on it. */}}
{{- range $role, $grant := dict "view" (list $read "view" "edit" "admin") "edit" (list $write "edit" "admin") }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s-%s:%s" $prefix $role $.Release.Namespace | quote }}
  labels:
    {{- include "outfall.operatorLabels" $ | nindent 4 }}
    {{- if $.Values.operator.aggregateRoles }}
    {{- range rest $grant }}
    rbac.authorization.k8s.io/aggregate-to-{{ . }}: "true"
    {{- end }}
    {{- end }}
rules:
  - apiGroups: [outfall.dev]
    resources: [egressservices, ingressservices, egresspolicies]
    verbs: {{ first $grant | toJson }}
---
{{- end }}
{{- /* Bound to nobody, since a group names other teams' namespaces, and a webhook's URL may hold a secret. */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s-group-reader:%s" $prefix .Release.Namespace | quote }}
  labels: {{- include "outfall.operatorLabels" . | nindent 4 }}
rules:
  - apiGroups: [outfall.dev]
    resources: [proxygroups, clusteregresspolicies]
    verbs: {{ toJson $read }}
{{- end }}
