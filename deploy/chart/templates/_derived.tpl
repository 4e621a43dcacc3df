{{/* Takes a key and a duration, and gives whole seconds. */}}
{{- define "outfall.seconds" -}}
{{- $units := dict
  "^(ms|msecs?|millis)$" 0.001
  "^(s|secs?|seconds?)$" 1
  "^(m|mins?|minutes?)$" 60
  "^(h|hrs?|hours?)$" 3600
  "^(d|days?)$" 86400
  "^(w|weeks?)$" 604800 -}}
{{- $seconds := 0.0 -}}
{{- range $part := regexFindAll "[0-9.]+[a-z]+" (last . | lower | nospace) -1 -}}
  {{- range $unit, $length := $units -}}
    {{- if regexMatch $unit (regexFind "[a-z]+" $part) -}}
      {{- $seconds = addf $seconds (mulf (regexFind "[0-9.]+" $part) $length) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if gt $seconds 2592000.0 -}}
  {{- fail (printf "%s: %q is over the limit of 30 days" (first .) (last .)) -}}
{{- end -}}
{{- ceil $seconds | int64 -}}
{{- end -}}

{{/*
drain.deadline, and time for the handover's checks and the report. The resets come within the
deadline, unless a full table, at 40 µs a flow, needs longer than that.
*/}}
{{- define "outfall.gracePeriod" -}}
{{- $seconds := include "outfall.seconds" (list "drain.deadline" .Values.drain.deadline) -}}
{{- $resets := div (add (mul (int64 .Values.limits.flows) 40) 999999) 1000000 -}}
{{- max (add $seconds 15) (add $resets 5) -}}
{{- end -}}

{{/*
The kernel charges the maps to the container: 400 bytes a flow, 36 MiB, and 464 KiB for each CPU that
the node could have. The request covers 128 of those, as hypervisors commonly announce, and the process.
The limit covers 512, the hook's process, large configs, and the second set of maps of a migration,
since the first stays charged to the Pod.
*/}}
{{- define "outfall.resources" -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- if not (or ($resources.requests).memory ($resources.limits).memory) -}}
  {{- $table := div (add (mul (int64 .Values.limits.flows) 400) 1048575) 1048576 -}}
  {{- $usual := add $table 36 (div (mul 128 464) 1024) -}}
  {{- $most := add $table 36 (div (mul 512 464) 1024) -}}
  {{- $resources = mergeOverwrite $resources (dict
    "requests" (dict "memory" (printf "%dMi" (add $usual 24)))
    "limits" (dict "memory" (printf "%dMi" (add $most $most 104)))) -}}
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
{{- $context = mergeOverwrite $context (.Values.securityContext | default dict) -}}
{{- /* As in any of Helm's values, null takes a default away. */ -}}
{{- range $key, $value := .Values.securityContext -}}
  {{- if kindIs "invalid" $value }}{{ $_ := unset $context $key }}{{ end -}}
{{- end -}}
{{- toYaml $context -}}
{{- end -}}

{{- define "outfall.image" -}}
{{- $image := .Values.image -}}
{{- $tag := $image.tag | default .Chart.AppVersion -}}
{{- printf "%s:%v" $image.repository (ternary $tag (int64 $tag) (kindIs "string" $tag)) -}}
{{- with $image.digest }}@{{ . }}{{ end -}}
{{- end -}}

{{/* Where the proxies answer their checks and nothing else. Each Service's health port leads there. */}}
{{- define "outfall.checksPort" -}}
{{- $port := .Values.checksPort | default (ternary 9007 9006 (eq (int .Values.httpPort) 9006)) | int -}}
{{- if eq $port (int .Values.httpPort) -}}
  {{- fail "checksPort: it is httpPort too; choose another" -}}
{{- end -}}
{{- $port -}}
{{- end -}}
