{{/*
Addresses, networks and names, judged as the gateway judges them. It refuses a whole config for one
bad value, so that value has to fail the render.
*/}}

{{/* Gives an address as 32 or 128 binary digits, and nothing for any other text. */}}
{{- define "outfall.bits" -}}
{{- if not (contains ":" .) -}}
  {{- if regexMatch `^((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)\.){4}$` (print . ".") -}}
    {{- range splitList "." . }}{{ printf "%08b" (atoi .) }}{{ end -}}
  {{- end -}}
{{- else -}}
  {{- $halves := list -}}
  {{- $valid := not (regexMatch `\..*:` .) -}}
  {{- range $half := splitList "::" . -}}
    {{- $bits := "" -}}
    {{- range ternary (list) (splitList ":" $half) (empty $half) -}}
      {{- if regexMatch `^[[:xdigit:]]{1,4}$` . -}}
        {{- $bits = printf "%s%016b" $bits (int64 (print "0x" .)) -}}
      {{- else -}}
        {{- $dotted := include "outfall.bits" . -}}
        {{- $valid = and $valid $dotted -}}
        {{- $bits = print $bits $dotted -}}
      {{- end -}}
    {{- end -}}
    {{- $halves = append $halves $bits -}}
  {{- end -}}
  {{- $missing := sub 128 (len (join "" $halves)) | int -}}
  {{- if and $valid (eq (len $halves) 1) (eq $missing 0) -}}
    {{- first $halves -}}
  {{- else if and $valid (eq (len $halves) 2) (gt $missing 0) -}}
    {{- join (repeat $missing "0") $halves -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* The same for a host, which may stand in brackets, or be IPv4 written as IPv6. */}}
{{- define "outfall.hostBits" -}}
{{- $bits := include "outfall.bits" (regexReplaceAll `^\[(.*)\]$` . "${1}") -}}
{{- regexReplaceAll `^0{80}1{16}` $bits "" -}}
{{- end -}}

{{/* Says what is wrong with a network, if anything. */}}
{{- define "outfall.networkFault" -}}
{{- $parts := splitList "/" . -}}
{{- $bits := include "outfall.bits" (first $parts) -}}
{{- $length := ternary (last $parts) (toString (len $bits)) (contains "/" .) -}}
{{- if or (not $bits) (gt (len $parts) 2) (not (regexMatch `^(0|[1-9]\d{0,2})$` $length)) (gt (atoi $length) (len $bits)) -}}
  {{- printf "%q is not a network; write it as in 10.89.0.0/16 or fd00::/64, or give one address" . -}}
{{- else if and (contains "/" .) (regexMatch `^0{80}1{16}` $bits) -}}
  {{- printf "%q is IPv4 written as IPv6; write it as an IPv4 network" . -}}
{{- else if contains "1" (substr (atoi $length) (len $bits) $bits) -}}
  {{- printf "%q has bits set beyond its prefix; clear them for the network, or write %s for the one host" . (first $parts) -}}
{{- end -}}
{{- end -}}

{{/* Says why a text is not the unicast address of a host, if it is not. */}}
{{- define "outfall.addressFault" -}}
{{- $bits := include "outfall.hostBits" . -}}
{{- $special := ternary `^(0{32}|1{32}|01111111|1010100111111110|1110)` `^(0{127}|1111111010|11111111)` (eq (len $bits) 32) -}}
{{- if not $bits -}}
  {{- printf "%q is not an IP address" . -}}
{{- else if regexMatch $special $bits -}}
  {{- printf "%q is loopback, link-local, multicast, broadcast or unspecified; write a unicast address" . -}}
{{- end -}}
{{- end -}}

{{/* Says what is wrong with a target, if anything. */}}
{{- define "outfall.targetFault" -}}
{{- $name := lower . | trimSuffix "." -}}
{{- if include "outfall.hostBits" . -}}
  {{- include "outfall.addressFault" . -}}
{{- else if regexMatch `(^|\.)localhost$` $name -}}
  {{- printf "%q is a name for loopback; write the address or name of another host" . -}}
{{- else if or (gt (len $name) 253) (regexMatch `(^|\.)\d+$` $name) (not (regexMatch `^(\w([-\w]{0,61}\w)?\.)+$` (print $name "."))) -}}
  {{- printf "%q is neither an IP address nor a DNS name; write it as in 192.0.2.10, 2001:db8::10 or db.example.com" . -}}
{{- end -}}
{{- end -}}

{{/* Takes an entry, and says what is wrong with its sourceAddress, if anything. */}}
{{- define "outfall.sourceFault" -}}
{{- $fault := "" -}}
{{- $lengths := list -}}
{{- range ternary (list .sourceAddress) .sourceAddress (kindIs "string" .sourceAddress) -}}
  {{- $fault = $fault | default (include "outfall.addressFault" .) -}}
  {{- $lengths = append $lengths (len (include "outfall.hostBits" .)) -}}
{{- end -}}
{{- $target := len (include "outfall.hostBits" .target) -}}
{{- if $fault -}}
  {{- $fault -}}
{{- else if ne (len (uniq $lengths)) (len $lengths) -}}
  a list takes one address of each family
{{- else if and $target (not (has $target $lengths)) -}}
  it is not of the target's family
{{- end -}}
{{- end -}}
