{{- /* The groups outlive the release, so their account does too. */}}
{{- if (.Values.operator).enabled }}
{{- $name := include "outfall.groupsName" . }}
{{- $keep := dict "helm.sh/resource-policy" "keep" }}
{{ include "outfall.boundAccount" (list . $name (dict "annotations" $keep)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s:%s" $name .Release.Namespace | quote }}
  labels: {{- include "outfall.operatorLabels" . | nindent 4 }}
  annotations: {{- toYaml $keep | nindent 4 }}
rules:
  # Whether a node is cordoned or on its way out, and which nodes a drain must hear from.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  # Which namespace has which address, for allowFrom and for the targets that are refused, and
  # whether an IngressService's Service still has its ClusterIP.
  - apiGroups: [""]
    resources: [pods, services]
    verbs: [list, watch]
  # Whether the Service proxy resets the connections of a Pod that turns unready.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [cilium, kube-router]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ quote $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outfall.operatorLabels" . | nindent 4 }}
  annotations: {{- toYaml $keep | nindent 4 }}
rules:
  # As for the release's own proxies, but the groups' names are not known here.
  - apiGroups: [""]
    resources: [pods, configmaps]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [{{ quote .Release.Namespace }}]
    verbs: [get]
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [get, list, watch]
  {{- if (.Values.witness).enabled }}
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch, create, delete]
---
{{- $metadata := dict "labels" (include "outfall.operatorLabels" . | fromYaml) "annotations" $keep }}
{{- $_ := set $metadata "name" (include "outfall.clusterName" (list . (printf "%s.marker" $name))) }}
{{ include "outfall.markerPolicy" (dict "root" . "metadata" $metadata "accounts" (list $name (include "outfall.impersonatorName" .))) }}
  {{- end }}
{{- end }}
