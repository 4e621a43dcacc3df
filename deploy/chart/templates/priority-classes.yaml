{{- $classes := list }}
{{- if and (include "outfall.priorityClassName" .) (not .Values.priorityClassName) }}
  {{- $classes = append $classes (dict "name" (include "outfall.priorityClassName" .) "labels" (include "outfall.labels" . | fromYaml)) }}
{{- end }}
{{- /* The groups outlive the release, and no Pod can be made without its class. */}}
{{- with include "outfall.groupsPriorityClassName" . }}
  {{- $keep := dict "helm.sh/resource-policy" "keep" }}
  {{- $classes = append $classes (dict "name" . "labels" (include "outfall.operatorLabels" $ | fromYaml) "annotations" $keep) }}
{{- end }}
{{- range $classes }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {{- toYaml . | nindent 2 }}
# The highest that is not reserved for Kubernetes itself.
value: 1000000000
description: Outfall's proxies carry the connections of other Pods, so those give way first.
{{- end }}
