# Each entry becomes a ClusterIP Service of that name. Editing this list restarts no Pod.
services: []
#  - name: orders-db
#    target: 192.0.2.10          # an address or a DNS name
#    ports:
#      - port: 5432              # on the Service
#        targetPort: 5432        # default: port
#        protocol: TCP           # or UDP
#        listenPort: 10001       # on the Pods; default: derived from name and port
#        name: postgres          # default: as in tcp-5432
#        appProtocol: postgresql
#    allowFrom: [10.89.0.0/16]   # required with hostNetwork
#    via: wg0
#    sourceAddress: 192.0.2.77   # another of the Pod's or node's addresses; a list takes one a family
#    maxConnections: 500         # for each proxy
#    closeIdleAfter: 1m
#    service: {}                 # overrides `service` below, and takes `clusterIP`

# These are as in the config file. The Pods' grace period is the deadline plus 15 s.
drain:
  deadline: 5m
limits:
  # The size of each proxy's flow table. The Pods' memory follows it, and a change rolls them.
  flows: 262144
timeouts: {}

# The release's own proxies, which serve `services`. They run unless the operator is on and `services`
# is empty. `enabled: true` or `false` decides otherwise.
proxies: {}

# Runs ProxyGroups and their Services; a cluster takes one, and needs Kubernetes 1.31. Its groups get
# this release's image, pull secrets and witnesses, and all else from their ProxyClass.
operator:
  enabled: false
  # How many Pods run. One leads, and the others wait for its lease.
  replicas: 2
  # The port for health checks and metrics.
  port: 9004
  # Lets whoever has Kubernetes' role admin or edit in a namespace manage its EgressServices,
  # IngressServices and EgressPolicies, and lets view read them. A group's allowedNamespaces says
  # which namespaces it serves.
  aggregateRoles: true
  apiProxy:
    # Makes the account of kube-apiserver groups in mode auth. It may act as anyone in the cluster,
    # and so may whoever can run a Pod in this namespace.
    allowImpersonation: false
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 512Mi}
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  extraEnv: []

# A privileged Pod on every node, which carries out EgressPolicies. It needs the operator, adds a
# chained plugin to the node's CNI config, and tolerates every taint. Turning it off cleans the nodes.
agent:
  enabled: false
  # Where the container runtime looks for CNI plugins, and for their config.
  cni:
    binDir: /opt/cni/bin
    confDir: /etc/cni/net.d
    # Keeps a chained copy of the network plugin's config that sorts first, and does not edit that file.
    # With false, Pods can start uncaptured if that plugin rewrites its file while the agent is down.
    ownFile: true
  # The DNS servers whose answers count for a policy's hosts.
  dns:
    service: kube-system/kube-dns
    # Further addresses that Pods ask, such as that of a node-local cache.
    servers: []
  # The agent's folder on the node's disk. It must outlast a restart of the node.
  stateDir: /var/lib/outfall
  # The node's folder for the socket at which the plugin asks the agent.
  runDir: /run/outfall
  # The port for health checks and metrics, on the host's network.
  port: 9009
  # How many nodes a roll takes at a time. While a node has no agent, its new Pods in namespaces
  # with policies wait.
  maxUnavailable: 10%
  # The kernel charges the maps to the container.
  resources:
    requests: {cpu: 20m, memory: 100Mi}
    limits: {memory: 512Mi}
  # No policy holds on the nodes that this leaves out.
  nodeSelector:
    kubernetes.io/os: linux
  priorityClassName: system-node-critical
  podLabels: {}
  podAnnotations: {}
  extraEnv: []

# Networks of the cluster that its API does not show, such as a Pod range that the network plugin
# manages. The operator's egress groups refuse targets in them, as they do the cluster's other addresses,
# and no policy captures them.
clusterCIDRs: []

# A small unprivileged Pod on every node, which tells a draining proxy when that node has let go of
# it. Without them, other nodes get only drain.quietPeriod. They tolerate every taint, and share the
# proxies' image, pull secrets and DNS settings. The uninstall Job of `hostNetwork` takes their
# securityContext, and their podLabels and podAnnotations over the proxies'.
witness:
  enabled: true
  # The port at which the proxies ask.
  port: 9003
  # kube-proxy's health server: a URL, or an address for port 10256. "" asks none.
  kubeProxy: $(HOST_IP)
  # Nodes that this leaves out get the quiet period.
  nodeSelector:
    kubernetes.io/os: linux
  # The default is the proxies'. A node too full for its witness makes every drain wait for giveUpAfter.
  priorityClassName: ""
  resources:
    requests: {cpu: 5m, memory: 16Mi}
    limits: {memory: 64Mi}
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}
  podLabels: {}
  podAnnotations: {}

# Settings for every Service. It also takes trafficDistribution, internalTrafficPolicy and ipFamilies.
service:
  # Both families in a dual-stack cluster, and the one there is in any other.
  ipFamilyPolicy: PreferDualStack
  annotations: {}
  labels: {}

# Run in the node's network namespace, so that targets see the node's address. It needs a DaemonSet,
# and a node takes one such release. A roll then has no surge: each Pod hands its connections over
# to the next. Every process of the node can use the routes that are for loopback only.
hostNetwork: false

# The kind of the proxies' workload. The default is a Deployment, since `kubectl drain` and autoscalers wait for
# its Pods before they remove a node. With hostNetwork it is a DaemonSet.
kind: ""
# How many proxies a Deployment has. With null, an autoscaler decides.
replicas: 2
# A successor is ready before a proxy begins to drain. With hostNetwork only maxUnavailable counts,
# and 0 means 1.
rollingUpdate:
  maxSurge: 25%
  maxUnavailable: 0
minReadySeconds: 0

# Takes minAvailable or maxUnavailable. The default is maxUnavailable: 1 for a Deployment, and
# minAvailable: 1 for a DaemonSet, where Kubernetes supports only a whole minAvailable.
podDisruptionBudget:
  enabled: true

# The preStop hook that begins a drain: exec, httpGet or none.
# With none the proxy exits at once, and its connections are reset.
preStop: exec
# The proxies' port for kubelet's checks, hooks, status and metrics.
httpPort: 9002
# Each Service's health port leads here, where only the checks are served. 0 means 9006, or 9007 if
# that is httpPort.
checksPort: 0

# Closes httpPort of the proxies, and of the operator's groups, to all but Outfall's own Pods.
networkPolicy:
  enabled: false
  # Further peers that may read status and metrics, such as Prometheus, as in a policy's `from`.
  monitoringFrom: []

# Health URLs are NAME.NAMESPACE.svc, which the Pod's search list completes under any cluster
# domain. Setting the domain spells them out.
clusterDomain: ""

# How the proxies, witnesses, agents, the operator and its groups write their logs: text or json.
# A change rolls their Pods.
logFormat: text

image:
  repository: localhost/outfall
  # The default is the chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The proxy container's capabilities. It needs all three, and drops the others.
capabilities: [NET_ADMIN, NET_RAW, SYS_ADMIN]
# Runs the proxies privileged, for runtimes where capabilities are not enough.
privileged: false
# This is merged over the proxy container's own.
securityContext: {}
podSecurityContext: {}

# Unless a memory request or limit is given, both are derived from limits.flows.
resources:
  requests:
    cpu: 50m

serviceAccount:
  create: true
  # The default is the release's full name. It is required with
  # `create: false`, unless rbac.create is off too.
  name: ""
  annotations: {}
# Forwarding and draining work without these rights. Witnesses and handovers need both values,
# except that a handover to a new image needs only `create`.
rbac:
  # Makes a Role for the proxies' own ConfigMap, the namespace's Pods, and Events. With witnesses,
  # it also covers Services, the witnesses' DaemonSet, and the marker's EndpointSlices.
  create: true
  # Also makes what belongs to the whole cluster: a ClusterRole that reads nodes, the admission
  # policies that narrow the Role, and the proxies' PriorityClass.
  nodes: true

nodeSelector:
  kubernetes.io/os: linux
tolerations: []
affinity: {}
# By default a Deployment spreads its Pods over the nodes, where it can.
topologySpreadConstraints: []
# The default is a class that the chart makes, above all ordinary Pods.
priorityClassName: ""
runtimeClassName: ""
# With hostNetwork, ClusterFirst becomes ClusterFirstWithHostNet.
dnsPolicy: ClusterFirst
dnsConfig: {}
hostAliases: []

nameOverride: ""
fullnameOverride: ""
commonLabels: {}
podLabels: {}
podAnnotations: {}

# A tunnel belongs in extraInitContainers with `restartPolicy: Always`, where it outlives the drain.
# One in extraContainers gets SIGTERM as the drain begins.
extraInitContainers: []
extraContainers: []
extraVolumes: []
# More mounts for the proxy container.
extraVolumeMounts: []
extraEnv: []

monitoring:
  # Shows status and metrics, which name every Service, to any caller. Otherwise a caller outside the
  # Pod must send the Pod's UID as `?key=`, as the ServiceMonitor does.
  public: false
  # This and prometheusRule need the Prometheus operator. Your Prometheus selects them by `labels`.
  serviceMonitor:
    # Scrapes every part that runs: proxies, groups' Pods, the operator, agents and witnesses.
    enabled: false
    # A drain that hits its deadline is seen only if it is scraped twice.
    interval: 15s
    labels: {}
  prometheusRule:
    # The alerts for the parts that run.
    enabled: false
    # Names of alerts to leave out.
    without: []
    labels: {}
  # A ConfigMap for Grafana's sidecar. It shows all releases, so enable it in one.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
    annotations: {}
