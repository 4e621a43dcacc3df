{{- if include "outfall.hasProxies" . }}
{{- $name := include "outfall.fullname" . }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" (include "outfall.serviceAccountName" .) "namespace" .Release.Namespace) }}
{{- if and .Values.rbac.create (not .Values.serviceAccount.create) (not .Values.serviceAccount.name) }}
  {{- fail "serviceAccount.name: with create: false and no name, the proxies' rights would go to every Pod that runs as `default`; name an account, or set rbac.create: false" }}
{{- end }}
{{- if and (.Values.operator).enabled (has .Values.serviceAccount.name (list (include "outfall.operatorName" .) (include "outfall.groupsName" .))) }}
  {{- fail (printf "serviceAccount.name: %s is an account of the operator's; choose another name" .Values.serviceAccount.name) }}
{{- end }}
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
  {{- if include "outfall.shedsByLabel" . }}
  # The label that keeps it in its Services. An admission policy allows no other change.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  {{- end }}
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
  {{- if and (.Values.witness).enabled .Values.rbac.nodes }}
  # Whether it is withdrawn from its Services, and its marker. An admission policy allows no other slice.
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
  # Whether the Service proxy resets the connections of a Pod that turns unready.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [cilium, kube-router]
    verbs: [list]
  {{- if .Values.hostNetwork }}
  # Which targets are ClusterIPs, which its packets cannot reach.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  {{- end }}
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
