{{- if and .Values.hostNetwork (include "outfall.hasProxies" .) }}
{{- $labels := mergeOverwrite (include "outfall.labels" . | fromYaml) (dict "app.kubernetes.io/component" "uninstall") }}
{{- /* Like a witness, it is unprivileged and wants no mesh's sidecar. AppArmor's annotations name a container. */}}
{{- $witness := .Values.witness | default dict }}
{{- $annotations := dict }}
{{- range $key, $value := mergeOverwrite dict (.Values.podAnnotations | default dict) ($witness.podAnnotations | default dict) }}
  {{- if not (hasPrefix "container.apparmor." $key) }}{{ $_ := set $annotations $key $value }}{{ end }}
{{- end }}
# Each proxy cleans its own node. In the middle of a handover a node has none, so this waits for it.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ printf "%s-uninstall" (include "outfall.fullname" . | trunc 53 | trimAll "-.") | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 120
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {{- mergeOverwrite dict (.Values.podLabels | default dict) ($witness.podLabels | default dict) $labels | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ include "outfall.serviceAccountName" . | quote }}
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      {{- $settings := pick .Values "imagePullSecrets" "tolerations" }}
      {{- range $key, $value := set $settings "priorityClassName" (include "outfall.priorityClassName" .) }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: wait
          image: {{ include "outfall.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [wait, rollout, {{ include "outfall.fullname" . | quote }}, --timeout=90s]
          resources:
            requests: {cpu: 5m, memory: 16Mi}
            limits: {memory: 128Mi}
          securityContext: {{- toYaml ($witness.securityContext | default dict) | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
