{{- if and .Values.hostNetwork (include "outfall.hasProxies" .) }}
{{- $labels := mergeOverwrite (include "outfall.labels" . | fromYaml) (dict "app.kubernetes.io/component" "uninstall") }}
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
      labels: {{- toYaml $labels | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ include "outfall.serviceAccountName" . | quote }}
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      {{- range $key, $value := pick .Values "imagePullSecrets" "priorityClassName" "tolerations" }}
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
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
