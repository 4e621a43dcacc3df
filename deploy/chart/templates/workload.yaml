{{- if include "outfall.hasProxies" . }}
{{- $daemonSet := include "outfall.isDaemonSet" . | empty | not }}
{{- $surges := not (has (toString .Values.rollingUpdate.maxSurge) (list "0" "0%")) }}
{{- $dips := not (has (toString .Values.rollingUpdate.maxUnavailable) (list "0" "0%")) }}
{{- if .Values.hostNetwork }}
  {{- include "outfall.checkHostNetwork" . }}
{{- else if not (or $surges $dips) }}
  {{- fail "rollingUpdate: maxSurge and maxUnavailable cannot both be 0" }}
{{- else if and $daemonSet $surges $dips }}
  {{- fail "rollingUpdate: a DaemonSet takes only one of maxSurge and maxUnavailable; set the other to 0" }}
{{- end -}}
apiVersion: apps/v1
kind: {{ ternary "DaemonSet" "Deployment" $daemonSet }}
metadata: {{- include "outfall.metadata" . | nindent 2 }}
spec:
  {{- if not (or $daemonSet (kindIs "invalid" .Values.replicas)) }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  {{- with .Values.minReadySeconds }}
  minReadySeconds: {{ int . }}
  {{- if not $daemonSet }}
  {{- /* The API server wants it longer. */}}
  progressDeadlineSeconds: {{ add (int .) 600 }}
  {{- end }}
  {{- end }}
  {{ ternary "updateStrategy" "strategy" $daemonSet }}:
    type: RollingUpdate
    rollingUpdate: {{- include "outfall.rollingUpdate" . | nindent 6 }}
  selector:
    matchLabels: {{- include "outfall.selectorLabels" . | nindent 6 }}
  template: {{- include "outfall.pod" . | nindent 4 }}
{{- end }}
