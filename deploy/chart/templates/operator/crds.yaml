{{- /* Not in crds/, which Helm would install without the operator too, and never upgrade. */}}
{{- if (.Values.operator).enabled }}
{{ .Files.Get "files/crds.yaml" }}
{{- end }}
