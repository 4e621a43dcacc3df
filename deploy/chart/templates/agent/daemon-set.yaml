{{- if (.Values.agent).enabled }}
{{- if not (.Values.operator).enabled }}
  {{- fail "agent.enabled: the agents get their policies and keys from the operator; set operator.enabled too" }}
{{- end }}
{{- $agent := .Values.agent }}
{{- range $agent.dns.servers }}
  {{- with include "outfall.networkFault" . }}{{ fail (printf "agent.dns.servers: %s" .) }}{{ end }}
{{- end }}
{{- $name := include "outfall.agentName" . }}
{{- $labels := include "outfall.agentLabels" . | fromYaml }}
{{- /* The plugin runs on the host, and finds the last two where the agent does. */}}
{{- $folders := list
  (list "cni-bin" $agent.cni.binDir "/host/cni/bin")
  (list "cni-conf" $agent.cni.confDir "/host/cni/net.d")
  (list "state" $agent.stateDir $agent.stateDir)
  (list "run" $agent.runDir $agent.runDir) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ quote $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  {{- /* A node takes one agent, and the programs in its Pods work on between two. */}}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson $agent.maxUnavailable }}}
  selector:
    matchLabels: {{- include "outfall.agentSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- mergeOverwrite dict ($agent.podLabels | default dict) $labels | toYaml | nindent 8 }}
      {{- with $agent.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ quote $name }}
      enableServiceLinks: false
      {{- /* So it starts without the network plugin and the cluster's DNS, which may wait for it. */}}
      hostNetwork: true
      dnsPolicy: Default
      terminationGracePeriodSeconds: 30
      tolerations:
        - operator: Exists
      {{- range $key, $value := merge (pick $agent "nodeSelector" "priorityClassName") (pick .Values "imagePullSecrets") }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: agent
          image: {{ include "outfall.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - agent
            - {{ printf "--keys-secret=%s/%s" .Release.Namespace (include "outfall.agentKeysName" .) | quote }}
            - {{ printf "--daemon-set=%s/%s" .Release.Namespace $name | quote }}
            {{- range $folders }}
            - {{ printf "--%s-dir=%s" (first .) (last .) | quote }}
            {{- end }}
            {{- if eq (toString $agent.cni.ownFile) "false" }}
            - --cni-edit-in-place
            {{- end }}
            {{- range .Values.clusterCIDRs }}
            - {{ printf "--cluster-cidr=%s" . | quote }}
            {{- end }}
            - {{ printf "--dns-service=%s" $agent.dns.service | quote }}
            {{- range $agent.dns.servers }}
            - {{ printf "--dns-server=%s" . | quote }}
            {{- end }}
            - --http-port={{ int $agent.port }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- with include "outfall.logEnv" . }}{{ . | nindent 12 }}{{ end }}
            {{- with $agent.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ int $agent.port }}
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
          resources: {{- toYaml ($agent.resources | default dict) | nindent 12 }}
          securityContext:
            privileged: true
            runAsUser: 0
            runAsNonRoot: false
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- range $folders }}
            - {name: {{ first . }}, mountPath: {{ last . | quote }}}
            {{- end }}
            - {name: netns, mountPath: /var/run/netns, mountPropagation: HostToContainer}
      volumes:
        {{- range append $folders (list "netns" "/var/run/netns") }}
        - name: {{ first . }}
          hostPath: {path: {{ index . 1 | quote }}, type: DirectoryOrCreate}
        {{- end }}
{{- end }}
