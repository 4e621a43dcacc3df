{{/*
`services` with every default filled in and every clash refused, as JSON under the key "services".
Both the Services and the config are made from this, so they cannot disagree.
*/}}
{{- define "outfall.services" -}}
{{- $services := list -}}
{{- $names := dict -}}
{{- $listeners := dict (printf "TCP/%d" (int .Values.httpPort)) "httpPort" -}}
{{- range $entry := .Values.services -}}
  {{- $name := $entry.name -}}
  {{- if hasKey $names $name -}}
    {{- fail (printf "services: %q is listed twice; give one entry all of its ports" $name) -}}
  {{- end -}}
  {{- $_ := set $names $name true -}}
  {{- $options := mergeOverwrite (deepCopy ($.Values.service | default dict)) ($entry.service | default dict) -}}
  {{- include "outfall.checkService" (list $ $entry $options) -}}

  {{- $ports := list -}}
  {{- $taken := dict -}}
  {{- $portNames := dict "health" true -}}
  {{- range $entry.ports -}}
    {{- $protocol := .protocol | default "TCP" | upper -}}
    {{- $port := coalesce .port .targetPort .listenPort | int -}}
    {{- if not $port -}}
      {{- fail (printf "services: a port of %q has no number; set `port`" $name) -}}
    {{- end -}}
    {{- $key := printf "%s/%d" $protocol $port -}}
    {{- if hasKey $taken $key -}}
      {{- fail (printf "services: %q lists port %s twice" $name $key) -}}
    {{- end -}}
    {{- $_ = set $taken $key true -}}

    {{- $portName := .name | default (printf "%s-%d" (lower $protocol) $port) -}}
    {{- if hasKey $portNames $portName -}}
      {{- fail (printf "services: %q already has a port named %q; choose another name" $name $portName) -}}
    {{- end -}}
    {{- $_ = set $portNames $portName true -}}

    {{- $listenPort := .listenPort | default (include "outfall.listenPort" (list $name $port)) | int -}}
    {{- $listener := printf "%s/%d" $protocol $listenPort -}}
    {{- $owner := printf "port %d of %q" $port $name -}}
    {{- with get $listeners $listener -}}
      {{- fail (printf "services: %s and %s would both listen on %s; give the newer one a `listenPort` of its own" . $owner $listener) -}}
    {{- end -}}
    {{- $_ = set $listeners $listener $owner -}}
    {{- with and $.Values.hostNetwork (include "outfall.nodeUse" (list $protocol $listenPort)) -}}
      {{- fail (printf "services: %s would listen on %s, which is %s; give it another `listenPort`" $owner $listener .) -}}
    {{- end -}}

    {{- $numbers := dict "port" $port "listenPort" $listenPort "targetPort" (.targetPort | default $port | int) -}}
    {{- $ports = append $ports (merge (dict "name" $portName "protocol" $protocol) $numbers (pick . "appProtocol")) -}}
  {{- end -}}

  {{- /* The health port steps aside for the Service's own. */ -}}
  {{- $healthPort := int $.Values.httpPort -}}
  {{- range $ports -}}
    {{- if hasKey $taken (printf "TCP/%d" $healthPort) -}}
      {{- $healthPort = add1 (mod $healthPort 65535) -}}
    {{- end -}}
  {{- end -}}
  {{- $host := list $name $.Release.Namespace "svc" (trimSuffix "." ($.Values.clusterDomain | default "")) | compact | join "." -}}

  {{- $service := omit $entry "ports" "service" -}}
  {{- $_ = set $service "ports" $ports -}}
  {{- $_ = set $service "service" $options -}}
  {{- $_ = set $service "healthPort" $healthPort -}}
  {{- $_ = set $service "healthCheck" (printf "http://%s:%d/healthz" $host $healthPort) -}}
  {{- $services = append $services $service -}}
{{- end -}}
{{- if gt (len $listeners) 16385 -}}
  {{- fail "services: a gateway takes at most 16,384 ports; split them over several releases" -}}
{{- end -}}
{{- dict "services" $services | toJson -}}
{{- end -}}

{{/*
Takes a name and a port, and gives a port from 10000 to 29999: below the node ports and the ephemeral
ones. A change to this formula would move the ports under every installed release.
*/}}
{{- define "outfall.listenPort" -}}
{{- $hash := printf "%s:%d" (first .) (last .) | sha256sum | trunc 8 | printf "0x%s" | int64 -}}
{{- add 10000 (mod $hash 20000) -}}
{{- end -}}

{{/* Takes the root, an entry and its Service's options, and refuses what cannot work. */}}
{{- define "outfall.checkService" -}}
{{- $values := (index . 0).Values -}}
{{- $entry := index . 1 -}}
{{- $options := index . 2 -}}
{{- $refusal := "" -}}
{{- if eq ($options.sessionAffinity | default "None") "ClientIP" -}}
  {{- $refusal = "sessionAffinity would blind the drain, whose probes would all reach one Pod; remove it" -}}
{{- else if $options.publishNotReadyAddresses -}}
  {{- $refusal = "publishNotReadyAddresses would blind the drain, since a terminating Pod would stay routed; remove it" -}}
{{- else if eq ($options.clusterIP | default "") "None" -}}
  {{- $refusal = "a headless Service would blind the drain, and maps no port; remove clusterIP" -}}
{{- else if hasKey $entry "healthCheck" -}}
  {{- $refusal = "the chart writes healthCheck, and another URL could blind the drain; remove it, or set clusterDomain" -}}
{{- else if and (eq ($options.internalTrafficPolicy | default "") "Local") (or $values.hostNetwork (ne $values.kind "DaemonSet") (has (toString $values.rollingUpdate.maxSurge) (list "0" "0%"))) -}}
  {{- $refusal = "internalTrafficPolicy: Local needs a successor on the same node; use a DaemonSet with a maxSurge, and no hostNetwork" -}}
{{- else if regexMatch `^(127\.[0-9.]+|169\.254\.[0-9.]+|0\.0\.0\.0|\[?::1?\]?|(.*\.)?localhost\.?)$` (lower $entry.target) -}}
  {{- $refusal = "a target cannot be loopback, link-local or unspecified; write the address or name of another host" -}}
{{- end -}}
{{- with $refusal -}}
  {{- fail (printf "services: %q: %s" $entry.name .) -}}
{{- end -}}
{{- end -}}
