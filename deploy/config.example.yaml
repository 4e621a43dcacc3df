# Every key of the config. Only version, and each Service's name, target and ports, are required.
version: v1
services:
  - name: orders-db
    target: 192.0.2.10
    ports:
      - protocol: TCP
        listenPort: 10001
        targetPort: 5432
    # Reached through this Service's own ClusterIP: a drain asks it "is it still me?"
    healthCheck: http://orders-db.egress.svc:9002/healthz
    allowFrom: [10.89.0.0/16]
    sourceAddress: 198.51.100.7 # one of the proxy's addresses, for the target's firewall
    closeIdleAfter: 1m # a connection pool never hangs up by itself
  - name: office-dns
    target: dns.corp.example.com
    ports:
      - {protocol: UDP, listenPort: 10053, targetPort: 53}
      - {protocol: TCP, listenPort: 10053, targetPort: 53}
    healthCheck: http://office-dns.egress.svc:9002/healthz
    via: wg0
    maxConnections: 500
drain:
  deadline: 5m
  quietPeriod: 10s
  giveUpAfter: 30s
  closeIdleAfter: never
  witnesses: []  # outside Kubernetes, one for each node, as in http://192.0.2.21:9003
limits:
  flows: 262144
  sourcePorts: 20000-29999
timeouts:
  tcpEstablished: 3h
  tcpHandshake: 20s
  tcpHalfClosed: 2m
  udp: 2m
# Addresses that move among proxies, with their connections. Every Service then needs allowFrom.
# floating:
#   addresses: [198.51.100.7, "2001:db8::7"] # assigned to no host; they all move together
#   members: [198.51.100.11, 198.51.100.12] # one address of each proxy, this one included
#   keyFile: key # beside this file; make it with `openssl rand -hex 32`
#   port: 9005
#   interval: 100ms
#   announce: {mode: L2} # or {mode: Route, table: 100}, or {mode: Webhook, url: URL}
# With floating, Pods can send flows through a tunnel, and on to the address that they dialled.
# policies:
#   - name: partner
#     number: 7 # what the wrapper calls it
#     allowedTargets: [203.0.113.0/24]
#     sourceAddress: 198.51.100.7
