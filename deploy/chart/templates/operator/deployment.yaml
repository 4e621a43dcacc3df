{{- range .Values.clusterCIDRs }}
  {{- with include "outfall.networkFault" . }}{{ fail (printf "clusterCIDRs: %s" .) }}{{ end }}
{{- end }}
{{- if (.Values.operator).enabled }}
{{- if semverCompare "<1.31.0-0" .Capabilities.KubeVersion.Version }}
  {{- fail (printf "operator.enabled: the operator needs Kubernetes 1.31 or later, and this is %s; upgrade the cluster, or use `services` (`helm template` takes --kube-version)" .Capabilities.KubeVersion.Version) }}
{{- end }}
{{- $operator := .Values.operator }}
{{- $selector := include "outfall.operatorSelector" . }}
{{- $labels := include "outfall.operatorLabels" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "outfall.operatorName" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  replicas: {{ int $operator.replicas }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- mergeOverwrite dict ($operator.podLabels | default dict) $labels | toYaml | nindent 8 }}
      {{- with $operator.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "outfall.operatorName" . | quote }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      {{- $settings := pick $operator "affinity" "nodeSelector" "priorityClassName" "tolerations" }}
      {{- range $key, $value := merge $settings (pick .Values "dnsConfig" "dnsPolicy" "imagePullSecrets") }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      containers:
        - name: operator
          image: {{ include "outfall.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - "--listen=[::]:{{ int $operator.port }}"
            - {{ printf "--image=%s" (include "outfall.image" .) | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            {{- range .Values.imagePullSecrets }}
            - {{ printf "--image-pull-secret=%s" .name | quote }}
            {{- end }}
            - {{ printf "--service-account=%s" (include "outfall.groupsName" .) | quote }}
            {{- if ($operator.apiProxy).allowImpersonation }}
            - {{ printf "--impersonating-account=%s" (include "outfall.impersonatorName" .) | quote }}
            {{- end }}
            {{- if (.Values.witness).enabled }}
            - {{ printf "--witness-daemon-set=%s" (include "outfall.witnessName" .) | quote }}
            - {{ printf "--marker-service=%s" (include "outfall.markerName" .) | quote }}
            {{- end }}
            {{- if (.Values.agent).enabled }}
            - --agents
            {{- end }}
            {{- with .Values.clusterDomain }}
            - {{ printf "--cluster-domain=%s" . | quote }}
            {{- end }}
          env:
            {{- range $name, $field := dict "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace" }}
            - name: {{ $name }}
              valueFrom:
                fieldRef:
                  fieldPath: {{ $field }}
            {{- end }}
            - name: OUTFALL_PRIORITY_CLASS
              value: {{ include "outfall.groupsPriorityClassName" . | quote }}
            {{- with .Values.clusterCIDRs }}
            - name: OUTFALL_CLUSTER_CIDRS
              value: {{ join "," . | quote }}
            {{- end }}
            {{- with include "outfall.logEnv" . }}{{ . | nindent 12 }}{{ end }}
            {{- with $operator.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ int $operator.port }}
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
          resources: {{- toYaml ($operator.resources | default dict) | nindent 12 }}
          securityContext: {{- toYaml ($operator.securityContext | default dict) | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
