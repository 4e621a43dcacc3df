{{- if (.Values.operator).enabled }}
{{- $name := include "outfall.operatorName" . }}
{{ include "outfall.boundAccount" (list . $name dict) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s:%s" $name .Release.Namespace | quote }}
  labels: {{- include "outfall.operatorLabels" . | nindent 4 }}
rules:
  - apiGroups: [outfall.dev]
    resources: [proxygroups, proxyclasses, egressservices, ingressservices, egresspolicies, clusteregresspolicies]
    verbs: [get, list, watch]
  - apiGroups: [outfall.dev]
    resources: [proxygroups/status, egressservices/status, ingressservices/status, egresspolicies/status, clusteregresspolicies/status]
    verbs: [patch]
  # What a team is told of its own resources.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # Owner references, where the API server checks the right to set them.
  - apiGroups: [outfall.dev]
    resources: [proxygroups/finalizers, egressservices/finalizers]
    verbs: [update]
  # Whether the Service proxy resets the connections of a Pod that turns unready.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [cilium, kube-router]
    verbs: [list]
  # The Service in each team's namespace.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch, delete]
  # The addresses behind allowFrom's namespaces, and the labels that policies select by.
  - apiGroups: [""]
    resources: [pods, namespaces]
    verbs: [list, watch]
  # The cluster's own addresses, which egress groups refuse as targets.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ quote $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outfall.operatorLabels" . | nindent 4 }}
rules:
  # What a group is made of.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [statefulsets, daemonsets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  # The certificates of API proxies, the keys of groups on the host's network, and the agents' keys.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, patch]
  # Which drains have cut connections.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  # Upgrades in place, and rolls.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch, delete]
  # Whether a Service has its endpoints, and those that are floating addresses.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch, create, patch, delete]
  # What Kubernetes leaves behind when such a Service loses its selector.
  - apiGroups: [""]
    resources: [endpoints]
    verbs: [delete]
  # The right to create cannot be limited to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [outfall-operator]
    verbs: [get, update]
{{- end }}
