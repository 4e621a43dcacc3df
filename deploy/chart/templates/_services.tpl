{{/*
`services` with every default filled in and every clash refused, as JSON under the key "services".
Both the Services and the config are made from this, so they cannot disagree.
*/}}
{{- define "outfall.services" -}}
{{- $services := list -}}
{{- $names := dict -}}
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

    {{- $numbers := dict "port" $port "targetPort" (.targetPort | default $port | int) -}}
    {{- $ports = append $ports (merge (dict "name" $portName "protocol" $protocol) $numbers (pick . "appProtocol" "listenPort")) -}}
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
{{- include "outfall.assignListenPorts" (list $ $services) -}}
{{- dict "services" $services | toJson -}}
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
{{- else if and (eq ($options.internalTrafficPolicy | default "") "Local") (or $values.hostNetwork (not (include "outfall.isDaemonSet" (first .))) (has (toString $values.rollingUpdate.maxSurge) (list "0" "0%"))) -}}
  {{- $refusal = "internalTrafficPolicy: Local needs a successor on the same node; set kind: DaemonSet, with a maxSurge, and no hostNetwork" -}}
{{- else if and (eq (len ($options.ipFamilies | default list)) 2) (has ($options.ipFamilyPolicy | default "") (list "" "SingleStack")) -}}
  {{- $refusal = "two ipFamilies need an ipFamilyPolicy of PreferDualStack or RequireDualStack" -}}
{{- else if and $options.clusterIP (not (include "outfall.bits" ($options.clusterIP | default ""))) -}}
  {{- $refusal = printf "clusterIP: %q is not an IP address" $options.clusterIP -}}
{{- else if and $values.hostNetwork (not (hasKey $entry "allowFrom")) -}}
  {{- $refusal = "with hostNetwork, any host that reaches a node could use it, ahead of the node's firewall; set allowFrom to the networks of your Pods and nodes" -}}
{{- else if and (eq (toString $entry.closeIdleAfter) "never") (ne ($values.drain.closeIdleAfter | default "never") "never") -}}
  {{- $refusal = "closeIdleAfter: `never` cannot undo drain.closeIdleAfter; write a time longer than drain.deadline" -}}
{{- end -}}
{{- with $entry.closeIdleAfter -}}
  {{- $_ := include "outfall.seconds" (list (printf "services: %q: closeIdleAfter" $entry.name) .) -}}
{{- end -}}
{{- if $entry.sourceAddress -}}
  {{- with include "outfall.sourceFault" $entry }}{{ $refusal = print "sourceAddress: " . }}{{ end -}}
{{- end -}}
{{- with include "outfall.targetFault" $entry.target }}{{ $refusal = print "target: " . }}{{ end -}}
{{- with $refusal -}}
  {{- fail (printf "services: %q: %s" $entry.name .) -}}
{{- end -}}
{{- end -}}
