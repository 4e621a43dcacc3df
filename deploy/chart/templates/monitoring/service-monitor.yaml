{{- if and ((.Values.monitoring).serviceMonitor).enabled (include "outfall.hasProxies" .) }}
{{- $monitor := .Values.monitoring.serviceMonitor }}
{{- $name := include "outfall.serviceName" (list . "metrics") }}
{{- range .Values.services }}
  {{- if eq .name $name }}
    {{- fail (printf "services: %q is the name of the ServiceMonitor's own Service; choose another" $name) }}
  {{- end }}
{{- end }}
{{- /* The egress Services would each list every Pod again, so this one gets a component of its own. */}}
{{- $component := dict "app.kubernetes.io/component" "metrics" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- mergeOverwrite (include "outfall.labels" . | fromYaml) $component | toYaml | nindent 4 }}
spec:
  clusterIP: None
  {{- /* A second family would list each Pod twice. */}}
  ipFamilyPolicy: SingleStack
  {{- /* Keeps a draining Pod listed. No traffic and no drain probe goes through this Service. */}}
  publishNotReadyAddresses: true
  selector: {{- include "outfall.selectorLabels" . | nindent 4 }}
  ports:
    - name: metrics
      port: {{ int .Values.httpPort }}
      targetPort: http
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "outfall.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outfall.labelsWith" (list . $monitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- mergeOverwrite (include "outfall.selectorLabels" . | fromYaml) $component | toYaml | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $monitor.interval | default "15s" | quote }}
      relabelings:
        {{- /* The operator's `service` would push Outfall's own aside, to `exported_service`. */}}
        - {action: labeldrop, regex: service}
        - {action: replace, targetLabel: job, replacement: outfall}
        - {action: replace, targetLabel: release, replacement: {{ .Release.Name | quote }}}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        {{- /* A proxy shows its Services only to a caller that knows its Pod's UID. */}}
        - {action: replace, targetLabel: __param_key, sourceLabels: [__meta_kubernetes_pod_uid]}
{{- end }}
