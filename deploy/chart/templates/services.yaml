{{- range (include "outfall.services" . | fromJson).services }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .name | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "outfall.labelsWith" (list $ .service.labels) | nindent 4 }}
  {{- with .service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: ClusterIP
  {{- range $key, $value := pick .service "clusterIP" "internalTrafficPolicy" "ipFamilies" "ipFamilyPolicy" "trafficDistribution" }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  selector: {{- include "outfall.selectorLabels" $ | nindent 4 }}
    {{- if include "outfall.shedsByLabel" $ }}
    {{ include "outfall.servingLabel" $ }}: {{ quote $.Release.Service }}
    {{- end }}
  ports:
    {{- range .ports }}
    - name: {{ .name | quote }}
      protocol: {{ .protocol }}
      port: {{ int .port }}
      {{- /* A number, since a name would have to be in the Pod template. */}}
      targetPort: {{ int .listenPort }}
      {{- with .appProtocol }}
      appProtocol: {{ toJson . }}
      {{- end }}
    {{- end }}
    - name: health
      protocol: TCP
      port: {{ int .healthPort }}
      targetPort: outfall-checks
{{- end }}
