{{/*
Takes the root and the Services, and gives each of their ports a `listenPort`.

A render cannot know which of two entries is installed, so their order must play no part: a newcomer
that took an installed port would get its clients until every kube-proxy has synced. Where two derive
the same number neither gets it. Each takes its second choice, and the proxies serve the old port meanwhile.
*/}}
{{- define "outfall.assignListenPorts" -}}
{{- $root := first . -}}
{{- $own := dict (toString (int $root.Values.httpPort)) "httpPort" (include "outfall.checksPort" $root) "checksPort" -}}
{{- $derivers := dict -}}
{{- range $service := last . -}}
  {{- range .ports -}}
    {{- if not .listenPort -}}
      {{- $key := printf "%s/%s" .protocol (include "outfall.listenPort" (list $service.name .port)) -}}
      {{- $_ := set $derivers $key (add1 (get $derivers $key | default 0)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- $owners := dict -}}
{{- range $service := last . -}}
  {{- range $port := .ports -}}
    {{- $number := .listenPort | default (include "outfall.listenPort" (list $service.name .port)) | int -}}
    {{- $nodeUse := and $root.Values.hostNetwork (include "outfall.nodeUse" (list .protocol $number)) -}}
    {{- $isContested := gt (get $derivers (printf "%s/%d" .protocol $number) | default 0 | int) 1 -}}
    {{- if and (not .listenPort) (or $nodeUse $isContested) -}}
      {{- $number = include "outfall.secondListenPort" (list $service.name .port) | int -}}
      {{- $nodeUse = "" -}}
    {{- end -}}
    {{- $key := printf "%s/%d" .protocol $number -}}
    {{- $owner := printf "port %d of %q" .port $service.name -}}
    {{- $rival := get $own (toString $number) | default (get $owners $key) | default (ternary "two other ports" "" (and $isContested (not (empty .listenPort)))) -}}
    {{- if $rival -}}
      {{- fail (printf "services: %s and %s would both listen on %s; give the newer one a `listenPort` of its own" $rival $owner $key) -}}
    {{- else if $nodeUse -}}
      {{- fail (printf "services: %s would listen on %s, which is %s; give it another `listenPort`" $owner $key $nodeUse) -}}
    {{- end -}}
    {{- $_ := set $owners $key $owner -}}
    {{- $_ = set $port "listenPort" $number -}}
  {{- end -}}
{{- end -}}
{{- if gt (len $owners) 16384 -}}
  {{- fail "services: a gateway takes at most 16,384 ports; split them over several releases" -}}
{{- end -}}
{{- include "outfall.checkListenPorts" (list $root.Values $owners) -}}
{{- end -}}

{{/*
Takes a name and a port, and gives a port from 10000 to 29999: below the node ports and the ephemeral
ones. A change to this formula would move the ports under every installed release.
*/}}
{{- define "outfall.listenPort" -}}
{{- $hash := printf "%s:%d" (first .) (last .) | sha256sum | trunc 8 | printf "0x%s" | int64 -}}
{{- add 10000 (mod $hash 20000) -}}
{{- end -}}

{{/* The same, from 61000 to 64999: above the ephemeral ports, and never another port's first choice. */}}
{{- define "outfall.secondListenPort" -}}
{{- $hash := printf "%s:%d" (first .) (last .) | sha256sum | substr 8 16 | printf "0x%s" | int64 -}}
{{- add 61000 (mod $hash 4000) -}}
{{- end -}}

{{/* Takes the values and a map with keys such as TCP/10001, and refuses what a gateway would. */}}
{{- define "outfall.checkListenPorts" -}}
{{- $values := first . -}}
{{- $taken := last . -}}
{{- $runs := 0 -}}
{{- $numbers := dict -}}
{{- range $key, $_ := $taken -}}
  {{- $_ := set $numbers (base $key) true -}}
  {{- if not (hasKey $taken (printf "%s/%d" (dir $key) (sub (base $key) 1))) }}{{ $runs = add1 $runs }}{{ end -}}
{{- end -}}
{{- if and $values.hostNetwork (gt $runs 128) -}}
  {{- fail (printf "services: the listen ports form %d runs, and hostNetwork allows 128; give them consecutive numbers with `listenPort`" $runs) -}}
{{- end -}}

{{- with $values.limits.sourcePorts -}}
  {{- $first := splitList "-" . | first | atoi -}}
  {{- $last := splitList "-" . | last | atoi -}}
  {{- if or (gt $first $last) (gt $last 65535) -}}
    {{- fail (printf "limits.sourcePorts: %q is not a range of ports; write two from 1 to 65535, the lower first" .) -}}
  {{- end -}}
  {{- $free := sub (add1 $last) $first -}}
  {{- range $number, $_ := $numbers -}}
    {{- if and (ge (atoi $number) $first) (le (atoi $number) $last) }}{{ $free = sub $free 1 }}{{ end -}}
  {{- end -}}
  {{- if not $free -}}
    {{- fail (printf "limits.sourcePorts: every port of %s is a listen port; choose a range apart from them" .) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
