{{/* Refuses what cannot work on the host's network. */}}
{{- define "outfall.checkHostNetwork" -}}
{{- $refusal := "" -}}
{{- if not (include "outfall.isDaemonSet" .) -}}
  {{- $refusal = "only a DaemonSet replaces a Pod on its own node, where the connections are; set kind: DaemonSet" -}}
{{- else if not (has (toString .Values.rollingUpdate.maxSurge) (list "0" "0%" "25%")) -}}
  {{- $refusal = "a node has room for one proxy, so a roll cannot surge; remove rollingUpdate.maxSurge" -}}
{{- else if eq .Values.preStop "none" -}}
  {{- $refusal = "with preStop: none the data plane would stay on the node for good; use exec or httpGet" -}}
{{- else if and .Values.rbac.create (not .Values.rbac.nodes) -}}
  {{- $refusal = "a proxy that cannot read its node never hands over; set rbac.nodes" -}}
{{- else -}}
  {{- range $key, $port := dict "httpPort" .Values.httpPort "checksPort" (include "outfall.checksPort" .) -}}
    {{- with include "outfall.nodeUse" (list "TCP" (int $port)) -}}
      {{- $refusal = printf "%s is %s; choose another" $key . -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- with $refusal -}}
  {{- fail (printf "hostNetwork: %s" .) -}}
{{- end -}}
{{- end -}}

{{/* Takes a protocol and a port, and says what a node commonly uses it for, if anything. */}}
{{- define "outfall.nodeUse" -}}
{{- $port := last . -}}
{{- $known := dict
  "TCP/22" "SSH" "TCP/179" "BGP" "TCP/2379" "etcd" "TCP/2380" "etcd" "TCP/6443" "the API server"
  "UDP/4789" "VXLAN" "UDP/6081" "Geneve" "UDP/8472" "VXLAN" -}}
{{- if and (ge $port 30000) (le $port 32767) -}}
  a node port
{{- else if eq $port 65535 -}}
  one that no routing rule can match
{{- else if and (eq (first .) "TCP") (ge $port 10248) (le $port 10259) -}}
  among the ports of kubelet, kube-proxy and the control plane
{{- else -}}
  {{- with get $known (printf "%s/%d" (first .) $port) }}the node's port for {{ . }}{{ end -}}
{{- end -}}
{{- end -}}

{{/* The default surge gives way, since old and new Pod would share an address. */}}
{{- define "outfall.rollingUpdate" -}}
{{- $update := .Values.rollingUpdate -}}
{{- if .Values.hostNetwork -}}
  {{- $none := has (toString $update.maxUnavailable) (list "0" "0%") -}}
  {{- $update = dict "maxSurge" 0 "maxUnavailable" (ternary 1 $update.maxUnavailable $none) -}}
{{- end -}}
{{- toYaml $update -}}
{{- end -}}
