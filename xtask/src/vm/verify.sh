# The guest's job for `cargo xtask verify`: the programs must load, and then forward.
# Without a path, the shell would run its own `ip`.
set -e
trap 'tail -n 80 /tmp/log' EXIT

# The client and the target have no route to each other. Offloads are off, so checksums are checked.
join() {
    /bin/ip netns add $1
    /bin/ip link add $1 up type veth peer name eth0 netns $1
    /bin/ip address add $2.1/24 dev $1
    /bin/ip address add $3::1/64 dev $1 nodad
    /bin/ip -n $1 address add $2.2/24 dev eth0
    /bin/ip -n $1 address add $3::2/64 dev eth0 nodad
    /bin/ip -n $1 link set eth0 up
    ethtool -K $1 tx off rx off >/dev/null
    /bin/ip netns exec $1 ethtool -K eth0 tx off rx off >/dev/null
}
join client 192.0.2 2001:db8:1
join target 198.51.100 2001:db8:2
/bin/ip route add default via 192.0.2.2

OUTFALL_LOG=outfall=debug outfall doctor >/tmp/log 2>&1
tail -n 80 /tmp/log

for listener in TCP6-LISTEN UDP6-RECVFROM; do
    /bin/ip netns exec target socat -t 10 $listener:7,ipv6only=0,fork EXEC:cat &
done
head -c 262144 /dev/urandom >/tmp/TCP
head -c 1001 /dev/urandom >/tmp/UDP
is_echoed() {
    /bin/ip netns exec client socat -t 3 -T 10 - $1:$2,connect-timeout=10 </tmp/$1 >/tmp/echo &&
        cmp /tmp/$1 /tmp/echo
}
if is_echoed TCP 192.0.2.1:10004 2>/dev/null; then
    echo "the target is reached without Outfall"
    exit 1
fi

cat >/tmp/config.yaml <<END
version: v1
services:
  - name: ipv4
    target: 198.51.100.2
    ports:
      - {protocol: TCP, listenPort: 10004, targetPort: 7}
      - {protocol: UDP, listenPort: 10004, targetPort: 7}
  - name: ipv6
    target: "2001:db8:2::2"
    ports:
      - {protocol: TCP, listenPort: 10006, targetPort: 7}
      - {protocol: UDP, listenPort: 10006, targetPort: 7}
END
outfall run --config /tmp/config.yaml >/tmp/log 2>&1 &
tries=60
until wget -qO /dev/null http://127.0.0.1:9002/readyz 2>/dev/null; do
    [ $((tries -= 1)) -gt 0 ] || { echo "the proxy is not ready"; exit 1; }
    sleep 1
done

for protocol in TCP UDP; do
    for proxy in 192.0.2.1 '[2001:db8:1::1]'; do
        for family in 4 6; do
            printf "%s by %s to the IPv%s target: " $protocol "$proxy" $family
            is_echoed $protocol "$proxy:1000$family"
            echo "$(wc -c </tmp/echo) bytes came back"
        done
    done
done
trap - EXIT
