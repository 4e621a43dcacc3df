{{- if (.Values.witness).enabled }}
{{- $witness := .Values.witness }}
{{- $marker := include "outfall.markerName" . }}
{{- range .Values.services }}
  {{- if eq .name $marker }}
    {{- fail (printf "services: %q is the name of the witnesses' marker Service; choose another" $marker) }}
  {{- end }}
{{- end }}
{{- /* A component of their own keeps them out of the proxies' Services and budget. */}}
{{- $component := dict "app.kubernetes.io/component" "witness" }}
{{- $labels := mergeOverwrite (include "outfall.labels" . | fromYaml) $component }}
{{- $host := list $marker .Release.Namespace "svc" (trimSuffix "." (.Values.clusterDomain | default "")) | compact | join "." -}}
# It has no selector: a draining proxy adds an EndpointSlice that leads to its marker.
apiVersion: v1
kind: Service
metadata:
  name: {{ $marker | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  type: ClusterIP
  ipFamilyPolicy: PreferDualStack
  ports:
    - {name: marker, protocol: TCP, port: 9003}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "outfall.witnessName" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  {{- /* They roll with the proxies, whose drains need a witness on every node throughout. */}}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  selector:
    matchLabels: {{- mergeOverwrite (include "outfall.selectorLabels" . | fromYaml) $component | toYaml | nindent 6 }}
  template:
    metadata:
      labels: {{- mergeOverwrite dict ($witness.podLabels | default dict) $labels | toYaml | nindent 8 }}
      {{- with $witness.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 5
      tolerations:
        - operator: Exists
      {{- $settings := pick .Values "dnsConfig" "dnsPolicy" "imagePullSecrets" }}
      {{- $_ := set $settings "nodeSelector" $witness.nodeSelector }}
      {{- $_ = set $settings "priorityClassName" (coalesce $witness.priorityClassName (include "outfall.priorityClassName" .) (include "outfall.groupsPriorityClassName" .)) }}
      {{- range $key, $value := $settings }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: witness
          image: {{ include "outfall.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - witness
            - "--listen=[::]:{{ int $witness.port }}"
            - {{ printf "--marker=http://%s:9003" $host | quote }}
            {{- with $witness.kubeProxy }}
            - {{ printf "--kube-proxy=%s" . | quote }}
            {{- end }}
          env:
            {{- range $name, $field := dict "NODE_NAME" "spec.nodeName" "HOST_IP" "status.hostIP" }}
            - name: {{ $name }}
              valueFrom:
                fieldRef:
                  fieldPath: {{ $field }}
            {{- end }}
            {{- with include "outfall.logEnv" . }}{{ . | nindent 12 }}{{ end }}
          ports:
            - name: witness
              containerPort: {{ int $witness.port }}
          livenessProbe:
            httpGet: {path: /livez, port: witness}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: witness}
            periodSeconds: 2
            timeoutSeconds: 3
          resources: {{- toYaml ($witness.resources | default dict) | nindent 12 }}
          securityContext: {{- toYaml ($witness.securityContext | default dict) | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
