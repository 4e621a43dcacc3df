{{/*
drain.deadline in whole seconds, and time for the handover's checks and the report. The resets come
within the deadline, unless a full table, at 40 µs a flow, needs longer than that.
*/}}
{{- define "outfall.gracePeriod" -}}
{{- $units := dict
  "^(ms|msecs?|millis)$" 0.001
  "^(s|secs?|seconds?)$" 1
  "^(m|mins?|minutes?)$" 60
  "^(h|hrs?|hours?)$" 3600
  "^(d|days?)$" 86400
  "^(w|weeks?)$" 604800 -}}
{{- $seconds := 0.0 -}}
{{- range $part := regexFindAll "[0-9.]+[a-z]+" (.Values.drain.deadline | lower | nospace) -1 -}}
  {{- range $unit, $length := $units -}}
    {{- if regexMatch $unit (regexFind "[a-z]+" $part) -}}
      {{- $seconds = addf $seconds (mulf (regexFind "[0-9.]+" $part) $length) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if or (le $seconds 0.0) (gt $seconds 2592000.0) -}}
  {{- fail (printf "drain.deadline: %q must be above zero and at most 30 days" .Values.drain.deadline) -}}
{{- end -}}
{{- $resets := div (add (mul (int64 .Values.limits.flows) 40) 999999) 1000000 -}}
{{- max (add (ceil $seconds) 15) (add $resets 5) -}}
{{- end -}}

{{/*
The kernel charges the maps to the container, at 400 bytes a flow. The request adds the process at its
peak. The limit adds room for the hook's process, for large configs, and for the second table of a
migration, since the first stays charged to the Pod.
*/}}
{{- define "outfall.resources" -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- if not (or ($resources.requests).memory ($resources.limits).memory) -}}
  {{- $table := div (add (mul (int64 .Values.limits.flows) 400) 1048575) 1048576 -}}
  {{- $resources = mergeOverwrite $resources (dict
    "requests" (dict "memory" (printf "%dMi" (add $table 48)))
    "limits" (dict "memory" (printf "%dMi" (add $table $table 128)))) -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end -}}

{{/* Root, because Kubernetes gives added capabilities to no other user. */}}
{{- define "outfall.securityContext" -}}
{{- $context := dict "runAsUser" 0 "runAsNonRoot" false "readOnlyRootFilesystem" true -}}
{{- if .Values.privileged -}}
  {{- $_ := set $context "privileged" true -}}
{{- else -}}
  {{- $_ := set $context "capabilities" (dict "drop" (list "ALL") "add" .Values.capabilities) -}}
  {{- $_ = set $context "seccompProfile" (dict "type" "RuntimeDefault") -}}
{{- end -}}
{{- mergeOverwrite $context (.Values.securityContext | default dict) | toYaml -}}
{{- end -}}

{{- define "outfall.image" -}}
{{- $image := .Values.image -}}
{{- printf "%s:%s" $image.repository (toString ($image.tag | default .Chart.AppVersion)) -}}
{{- with $image.digest }}@{{ . }}{{ end -}}
{{- end -}}
