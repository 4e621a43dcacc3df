{{- if and .Values.podDisruptionBudget.enabled (include "outfall.hasProxies" .) }}
{{- $daemonSet := include "outfall.isDaemonSet" . | empty | not }}
{{- $budget := pick .Values.podDisruptionBudget "minAvailable" "maxUnavailable" }}
{{- if gt (len $budget) 1 }}
  {{- fail "podDisruptionBudget: set only one of minAvailable and maxUnavailable" }}
{{- else if and $daemonSet (or (hasKey $budget "maxUnavailable") (kindIs "string" $budget.minAvailable)) }}
  {{- /* The other forms need the scale subresource, which a DaemonSet lacks. */}}
  {{- fail "podDisruptionBudget: for a DaemonSet, Kubernetes supports only a whole number as minAvailable, and anything else blocks every eviction" }}
{{- end -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "outfall.metadata" . | nindent 2 }}
spec:
  {{- $budget | default (dict (ternary "minAvailable" "maxUnavailable" $daemonSet) 1) | toYaml | nindent 2 }}
  {{- /* A proxy that is not ready gets no new connection, and drains like any other. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "outfall.selectorLabels" . | nindent 6 }}
{{- end }}
