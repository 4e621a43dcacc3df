{{- if (.Values.networkPolicy).enabled }}
{{- $options := .Values.networkPolicy }}
{{- $policies := list }}
{{- if and (include "outfall.hasProxies" .) (not .Values.hostNetwork) }}
  {{- $ports := list }}
  {{- range (include "outfall.services" . | fromJson).services }}
    {{- range .ports }}{{ $ports = append $ports (dict "protocol" .protocol "port" (int .listenPort)) }}{{ end }}
  {{- end }}
  {{- $pods := dict "matchLabels" (include "outfall.selectorLabels" . | fromYaml) }}
  {{- $policies = append $policies (dict "metadata" (include "outfall.metadata" . | fromYaml) "pods" $pods "ports" $ports "readers" (list $pods)) }}
{{- end }}
{{- if (.Values.operator).enabled }}
  {{- /* The range of listen ports, and the port of an API proxy. */}}
  {{- $ports := list
    (dict "protocol" "TCP" "port" 10000 "endPort" 29999) (dict "protocol" "UDP" "port" 10000 "endPort" 29999) (dict "protocol" "TCP" "port" 8443) }}
  {{- /* Where the agents send wrapped packets. */}}
  {{- if (.Values.agent).enabled }}{{ $ports = append $ports (dict "protocol" "UDP" "port" 9008) }}{{ end }}
  {{- $pods := dict "matchLabels" (dict "app.kubernetes.io/component" "proxy" "app.kubernetes.io/managed-by" "outfall-operator") }}
  {{- $operator := dict "matchLabels" (include "outfall.operatorSelector" . | fromYaml) }}
  {{- $metadata := dict "name" (include "outfall.groupsName" .) "namespace" .Release.Namespace "labels" (include "outfall.operatorLabels" . | fromYaml) }}
  {{- $policies = append $policies (dict "metadata" $metadata "pods" $pods "ports" $ports "readers" (list $pods $operator)) }}
{{- end }}
{{- range $policies }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- toYaml .metadata | nindent 2 }}
spec:
  podSelector: {{- toYaml .pods | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    # Each Service's allowFrom judges its clients, and the health port tells nothing of the Services.
    - ports: {{- append .ports (dict "protocol" "TCP" "port" "outfall-checks") | toYaml | nindent 8 }}
    # Status and metrics name every Service.
    - ports:
        - {protocol: TCP, port: http}
      from:
        {{- range .readers }}
        - podSelector: {{- toYaml . | nindent 12 }}
        {{- end }}
        {{- with $options.monitoringFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- if ($.Values.witness).enabled }}
    # Each marker has a new port.
    - ports:
        - {protocol: TCP}
      from:
        - podSelector:
            matchLabels: {{- set (include "outfall.selectorLabels" $ | fromYaml) "app.kubernetes.io/component" "witness" | toYaml | nindent 14 }}
    {{- end }}
{{- else }}
  {{- fail "networkPolicy.enabled: a policy selects no Pod on the host's network; keep others from httpPort with the nodes' firewall" }}
{{- end }}
{{- end }}
