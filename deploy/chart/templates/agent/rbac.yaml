{{- if (.Values.agent).enabled }}
{{- $name := include "outfall.agentName" . }}
{{- $labels := include "outfall.agentLabels" . | fromYaml }}
{{ include "outfall.boundAccount" (list . $name (dict "labels" $labels)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s:%s" $name .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
rules:
  - apiGroups: [outfall.dev]
    resources: [egresspolicies, clusteregresspolicies, egressservices, proxygroups]
    verbs: [list, watch]
  # The labels that policies select by.
  - apiGroups: [""]
    resources: [pods, namespaces]
    verbs: [get, list, watch]
  # The cluster's own addresses and those of its DNS, which are never captured.
  - apiGroups: [""]
    resources: [nodes, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
  # The start-up taint of its own node. The admission policy below allows no other change.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ quote $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "outfall.agentKeysName" . }}]
    verbs: [list, watch]
  # Once that is deleted, each agent cleans its node as it stops.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ quote $name }}]
    verbs: [list, watch]
---
{{- $metadata := dict "name" (include "outfall.clusterName" (list . (printf "%s.taint" $name))) "labels" $labels }}
{{ include "outfall.taintPolicy" (dict "root" . "metadata" $metadata "accounts" (list $name)) }}
{{- end }}
