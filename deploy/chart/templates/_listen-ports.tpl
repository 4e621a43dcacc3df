{{/*
Takes the root and the Services, and gives each of their ports a `listenPort`. Of two that derive the
same number the earlier keeps it. The later is `displaced` to a number that no other port wants, so
that a clash moves no third one.
*/}}
{{- define "outfall.assignListenPorts" -}}
{{- $root := first . -}}
{{- $own := dict (toString (int $root.Values.httpPort)) "httpPort" (include "outfall.checksPort" $root) "checksPort" -}}
{{- $owners := dict -}}
{{- $displaced := list -}}
{{- range $service := last . -}}
  {{- range $port := .ports -}}
    {{- $number := .listenPort | default (include "outfall.listenPort" (list $service.name .port)) | int -}}
    {{- $key := printf "%s/%d" .protocol $number -}}
    {{- $owner := printf "port %d of %q" .port $service.name -}}
    {{- $ours := get $own (toString $number) -}}
    {{- $rival := $ours | default (get $owners $key) -}}
    {{- $nodeUse := and $root.Values.hostNetwork (include "outfall.nodeUse" (list .protocol $number)) -}}
    {{- if not (or $rival $nodeUse) -}}
      {{- $_ := set $owners $key $owner -}}
      {{- $_ = set $port "listenPort" $number -}}
    {{- else if not (or .listenPort $ours) -}}
      {{- $displaced = append $displaced (list $service.name $port) -}}
    {{- else if $rival -}}
      {{- fail (printf "services: %s and %s would both listen on %s; give the newer one a `listenPort` of its own" $rival $owner $key) -}}
    {{- else -}}
      {{- fail (printf "services: %s would listen on %s, which is %s; give it another `listenPort`" $owner $key $nodeUse) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if gt (add (len $owners) (len $displaced)) 16384 -}}
  {{- fail "services: a gateway takes at most 16,384 ports; split them over several releases" -}}
{{- end -}}

{{- range $pair := $displaced -}}
  {{- $port := last $pair -}}
  {{- /* At worst 82% of the numbers are taken, so all these tries never fail. */ -}}
  {{- range $try := until 200 -}}
    {{- if not $port.displaced -}}
      {{- $number := include "outfall.listenPort" (list (printf "%s/%d" (first $pair) $try) $port.port) | int -}}
      {{- $key := printf "%s/%d" $port.protocol $number -}}
      {{- $nodeUse := and $root.Values.hostNetwork (include "outfall.nodeUse" (list $port.protocol $number)) -}}
      {{- if not (or (hasKey $owners $key) (hasKey $own (toString $number)) $nodeUse) -}}
        {{- $_ := set $owners $key true -}}
        {{- $_ = set $port "listenPort" $number -}}
        {{- $_ = set $port "displaced" true -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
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
