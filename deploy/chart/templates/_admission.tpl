{{/*
RBAC cannot limit a write to certain objects or fields, so these policies do. Each takes a map with
`root`, the policy's `metadata`, and the `accounts` that it applies to.
*/}}

{{/* The accounts may write the EndpointSlices of the marker Service, and no others. */}}
{{- define "outfall.markerPolicy" -}}
{{- $marker := include "outfall.markerName" .root -}}
{{- $rule := dict "apiGroups" (list "discovery.k8s.io") "resources" (list "endpointslices") "operations" (list "CREATE" "UPDATE" "DELETE") -}}
{{- $check := dict
  "expression" (printf "[object, oldObject].all(slice, slice == null || slice.metadata.?labels[?'kubernetes.io/service-name'].orValue('') == '%s')" $marker)
  "message" (printf "a proxy may write only the EndpointSlices of the Service %s" $marker) -}}
{{- include "outfall.policy" (merge (dict "rule" $rule "checks" (list $check)) .) -}}
{{- end -}}

{{/* A Pod of the accounts may drop and restore its own serving label, and change nothing else. */}}
{{- define "outfall.labelPolicy" -}}
{{- $label := include "outfall.servingLabel" .root -}}
{{- $rule := dict "apiGroups" (list "") "resources" (list "pods") "operations" (list "UPDATE") -}}
{{- $terms := list
  "object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/pod-name'].orValue([])"
  "object.spec == oldObject.spec"
  "object.metadata.?annotations == oldObject.metadata.?annotations"
  "object.metadata.?finalizers == oldObject.metadata.?finalizers"
  "dyn(object.metadata).?ownerReferences == dyn(oldObject.metadata).?ownerReferences"
  (printf "[object, oldObject].all(pod, pod.metadata.labels.all(key, key == '%s' || object.metadata.labels[?key] == oldObject.metadata.labels[?key]))" $label) -}}
{{- $check := dict "expression" (join " && " $terms) "message" (printf "a proxy may change only the label %s of its own Pod" $label) -}}
{{- include "outfall.policy" (merge (dict "rule" $rule "checks" (list $check)) .) -}}
{{- end -}}

{{/* A Pod of the accounts may lift the agents' taint from its own node, and change nothing else. */}}
{{- define "outfall.taintPolicy" -}}
{{- $taint := "outfall.dev/agent-not-ready" -}}
{{- $rule := dict "apiGroups" (list "") "resources" (list "nodes") "operations" (list "UPDATE") -}}
{{- $terms := list
  "object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])"
  (printf "object.spec.?taints.orValue([]) == oldObject.spec.?taints.orValue([]).filter(taint, taint.key != '%s')" $taint)
  "dyn(object.metadata).?ownerReferences == dyn(oldObject.metadata).?ownerReferences" -}}
{{- range list "metadata.?labels" "metadata.?annotations" "metadata.?finalizers" "spec.?unschedulable" "spec.?podCIDRs" "spec.?providerID" -}}
  {{- $terms = append $terms (printf "object.%s == oldObject.%s" . .) -}}
{{- end -}}
{{- $check := dict "expression" (join " && " $terms) "message" (printf "an agent may only lift the taint %s from its own node" $taint) -}}
{{- include "outfall.policy" (merge (dict "rule" $rule "checks" (list $check)) .) -}}
{{- end -}}

{{/* Also takes the `rule` that matches requests, and the `checks` that they must pass. */}}
{{- define "outfall.policy" -}}
{{- $namespace := .root.Release.Namespace -}}
{{- $users := list -}}
{{- range .accounts }}{{ $users = append $users (printf "system:serviceaccount:%s:%s" $namespace .) }}{{ end -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- toYaml .metadata | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: {{ quote $namespace }}
    resourceRules: {{- set .rule "apiVersions" (list "v1") | list | toYaml | nindent 6 }}
  matchConditions:
    - name: proxies
      expression: {{ printf "request.userInfo.username in %s" (toJson $users) | quote }}
  validations: {{- toYaml .checks | nindent 4 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- toYaml .metadata | nindent 2 }}
spec:
  policyName: {{ quote .metadata.name }}
  validationActions: [Deny]
{{- end -}}
