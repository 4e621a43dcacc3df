{{/* The Pod template. It must not read `services`, or an edit there would roll the Pods. */}}
{{- define "outfall.pod" -}}
{{- $selector := include "outfall.selectorLabels" . | fromYaml -}}
metadata:
  labels: {{- include "outfall.labelsWith" (list . .Values.podLabels) | nindent 4 }}
  {{- /* A table's size is fixed when it is made, so a new size needs new Pods. */}}
  {{- $annotations := dict "outfall/flows" (int64 .Values.limits.flows | toString) "kubectl.kubernetes.io/default-container" "proxy" }}
  annotations: {{- mergeOverwrite $annotations (.Values.podAnnotations | default dict) | toYaml | nindent 4 }}
spec:
  serviceAccountName: {{ include "outfall.serviceAccountName" . | quote }}
  terminationGracePeriodSeconds: {{ include "outfall.gracePeriod" . }}
  {{- /* Links would make OUTFALL_* variables of a Service whose name begins with "outfall". */}}
  enableServiceLinks: false
  {{- if and (eq .Values.dnsPolicy "None") (not .Values.clusterDomain) }}
    {{- fail "dnsPolicy: None drops the search list that completes the health URLs; set clusterDomain" }}
  {{- end }}
  {{- $settings := pick .Values "affinity" "dnsConfig" "dnsPolicy" "hostAliases" "hostNetwork" "imagePullSecrets" "nodeSelector" "runtimeClassName" "tolerations" }}
  {{- $_ := set $settings "priorityClassName" (include "outfall.priorityClassName" .) }}
  {{- if and .Values.hostNetwork (eq .Values.dnsPolicy "ClusterFirst") }}
    {{- $_ := set $settings "dnsPolicy" "ClusterFirstWithHostNet" }}
  {{- end }}
  {{- range $key, $value := $settings }}
  {{- if $value }}
  {{- dict $key $value | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- if .Values.topologySpreadConstraints }}
  topologySpreadConstraints: {{- toYaml .Values.topologySpreadConstraints | nindent 4 }}
  {{- else if not (include "outfall.isDaemonSet" .) }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      {{- /* If the old Pods counted, a roll could leave all new ones on one node. */}}
      matchLabelKeys: [pod-template-hash]
      labelSelector:
        matchLabels: {{- toYaml $selector | nindent 10 }}
  {{- end }}
  {{- with .Values.podSecurityContext }}
  securityContext: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with .Values.extraInitContainers }}
  initContainers: {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    - {{ include "outfall.proxy" . | indent 6 | trim }}
    {{- with .Values.extraContainers }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  volumes:
    - name: outfall-config
      configMap:
        name: {{ include "outfall.fullname" . | quote }}
    {{- with .Values.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}

{{- define "outfall.proxy" -}}
{{- $peers := list -}}
{{- range $key, $value := include "outfall.selectorLabels" . | fromYaml -}}
  {{- $peers = append $peers (printf "%s=%s" $key $value) -}}
{{- end -}}
name: proxy
image: {{ include "outfall.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
args:
  - run
  - --config=/etc/outfall/config.yaml
  {{- if eq .Values.preStop "none" }}
  - --keep-dataplane
  {{- end }}
env:
  {{- range $name, $field := dict "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace" "NODE_NAME" "spec.nodeName" "POD_IPS" "status.podIPs" }}
  - name: {{ $name }}
    valueFrom:
      fieldRef:
        fieldPath: {{ $field }}
  {{- end }}
  {{- if not (.Values.monitoring).public }}
  - name: OUTFALL_STATUS_KEY
    valueFrom:
      fieldRef:
        fieldPath: metadata.uid
  {{- end }}
  {{- /* A variable and not the flag, so that the exec hook follows it. */}}
  - name: OUTFALL_LISTEN
    value: "[::]:{{ int .Values.httpPort }}"
  - name: OUTFALL_CHECKS_LISTEN
    value: "[::]:{{ include "outfall.checksPort" . }}"
  {{- if .Values.hostNetwork }}
  - name: OUTFALL_HOST_NETWORK
    value: "true"
  {{- end }}
  - name: OUTFALL_CONFIG_MAP
    value: {{ include "outfall.fullname" . | quote }}
  - name: OUTFALL_PEER_SELECTOR
    value: {{ join "," $peers | quote }}
  {{- if include "outfall.shedsByLabel" . }}
  - name: OUTFALL_SERVING_LABEL
    value: "{{ include "outfall.servingLabel" . }}={{ .Release.Service }}"
  {{- end }}
  {{- if (.Values.witness).enabled }}
  - name: OUTFALL_MARKER_SERVICE
    value: {{ include "outfall.markerName" . | quote }}
  - name: OUTFALL_WITNESS_DAEMON_SET
    value: {{ include "outfall.witnessName" . | quote }}
  {{- end }}
  {{- with include "outfall.logEnv" . }}{{ . | nindent 2 }}{{ end }}
  {{- with .Values.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
ports:
  - name: http
    containerPort: {{ int .Values.httpPort }}
  - name: outfall-checks
    containerPort: {{ include "outfall.checksPort" . }}
{{- if eq .Values.preStop "exec" }}
lifecycle:
  preStop:
    exec:
      command: [/outfall, drain, --hook]
{{- else if eq .Values.preStop "httpGet" }}
lifecycle:
  preStop:
    httpGet:
      path: /preshutdown?hook
      port: http
      {{- if .Values.hostNetwork }}
      {{- /* kubelet knows no address of its own for such a Pod. */}}
      host: 127.0.0.1
      {{- end }}
{{- end }}
{{- /* Forwarding outlives a hung process, so killing it soon costs nothing and a drain gains nothing. */}}
startupProbe:
  httpGet: {path: /livez, port: http}
  periodSeconds: 1
  timeoutSeconds: 3
  failureThreshold: 120
  terminationGracePeriodSeconds: 3
livenessProbe:
  httpGet: {path: /livez, port: http}
  periodSeconds: 5
  timeoutSeconds: 3
  failureThreshold: 3
  terminationGracePeriodSeconds: 3
readinessProbe:
  {{- /* A Deployment's Pod can ignore a cordon, since it is evicted and drains before its node goes. */}}
  {{- $shedsByReadiness := and (include "outfall.isDaemonSet" .) (not (include "outfall.shedsByLabel" .)) }}
  httpGet: {path: "/servingz{{ if not $shedsByReadiness }}?exclude=cordon{{ end }}", port: http}
  periodSeconds: 2
  timeoutSeconds: 3
  failureThreshold: 2
resources: {{- include "outfall.resources" . | nindent 2 }}
securityContext: {{- include "outfall.securityContext" . | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - name: outfall-config
    mountPath: /etc/outfall
    readOnly: true
  {{- with .Values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{/* Empty for the default, so that an upgrade changes no Pod. */}}
{{- define "outfall.logEnv" -}}
{{- if eq (toString .Values.logFormat) "json" -}}
- {name: OUTFALL_LOG_FORMAT, value: json}
{{- end -}}
{{- end -}}
