{{- if include "outfall.hasProxies" . }}
{{- $name := include "outfall.fullname" . }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" (include "outfall.serviceAccountName" .) "namespace" .Release.Namespace) }}
{{- if .Values.serviceAccount.create }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "outfall.serviceAccountName" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outfall.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- if .Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "outfall.metadata" . | nindent 2 }}
rules:
  # Its own deletion time, whether a peer is ready, and where the witnesses are.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # Edits, sooner than kubelet mounts them.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ quote $name }}]
    verbs: [get, list, watch]
  # The report of a drain.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- if .Values.hostNetwork }}
  # Whether a successor will come to its node.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ quote $name }}]
    verbs: [get]
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [{{ quote .Release.Namespace }}]
    verbs: [get]
  {{- end }}
  {{- if (.Values.witness).enabled }}
  # Whether it is withdrawn from its Services, and its marker.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch, create, delete]
  # Which nodes should have a witness.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ include "outfall.witnessName" . | quote }}]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "outfall.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects: {{- toYaml $subjects | nindent 2 }}
{{- if .Values.rbac.nodes }}
{{- /* No name holds a colon, so releases in different namespaces never share this one. */}}
{{- $clusterName := printf "%s:%s" $name .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $clusterName }}
  labels: {{- include "outfall.labels" . | nindent 4 }}
rules:
  # Whether a node is cordoned or on its way out, and which nodes a drain must hear from.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $clusterName }}
  labels: {{- include "outfall.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $clusterName }}}
subjects: {{- toYaml $subjects | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
