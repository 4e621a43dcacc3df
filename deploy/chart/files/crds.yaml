# Written by `outfall operator crds`. Edit the Rust types, not this file.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: proxygroups.outfall.dev
spec:
  group: outfall.dev
  names:
    categories:
    - outfall
    kind: ProxyGroup
    plural: proxygroups
    singular: proxygroup
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.type
      name: Type
      type: string
    - jsonPath: .spec.proxyClass
      name: Class
      type: string
    - jsonPath: .status.desiredReplicas
      name: Desired
      type: integer
    - jsonPath: .status.readyReplicas
      name: Serving
      type: integer
    - jsonPath: .status.updatedReplicas
      name: Up-to-date
      type: integer
    - jsonPath: .status.url
      name: URL
      type: string
    - jsonPath: .status.sourceAddresses
      name: Addresses
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    - jsonPath: .status.addresses[0].address
      name: Floating
      type: string
    - jsonPath: .status.addresses[0].node
      name: Owner
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Proxies that serve the same Services, and who may use them.
        properties:
          spec:
            properties:
              addresses:
                description: |-
                  Floating addresses. One proxy at a time owns them all, targets see them, and connections
                  move with them. Each must be unused, and reachable from every node.
                items:
                  maxLength: 45
                  type: string
                  x-kubernetes-validations:
                  - message: write one IP address that is not loopback, link-local, multicast or unspecified
                    rule: isIP(self) && ip(self).isGlobalUnicast()
                maxItems: 64
                type: array
              allowPolicies:
                description: |-
                  Lets EgressPolicies and ClusterEgressPolicies use the group, and has the agents vouch for the
                  clients of its EgressServices. NetworkPolicies then see only UDP to its addresses.
                type: boolean
              allowedNamespaces:
                description: |-
                  The namespaces that may use the group. Type ingress requires it. Otherwise absent allows
                  all, and empty allows none.
                items:
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  type: string
                maxItems: 4096
                nullable: true
                type: array
              allowedTargets:
                description: |-
                  The only targets allowed: CIDRs, addresses, DNS names, and names like *.example.com. Absent
                  allows all but the cluster's own addresses and the clouds' metadata addresses.
                items:
                  maxLength: 253
                  type: string
                  x-kubernetes-validations:
                  - message: >-
                      write an address, a CIDR with no bits beyond its prefix, or a name in lower
                      case like db.example.com or *.example.com
                    rule: >-
                      isIP(self) || (isCIDR(self) && cidr(self) == cidr(self).masked()) ||
                      self.matches('^([*][.])?([a-z0-9_]([-a-z0-9_]{0,61}[a-z0-9_])?[.])*[a-z]([-a-z0-9]{0,61}[a-z0-9])?[.]?$')
                maxItems: 256
                type: array
              announce:
                description: >-
                  How the owner draws the traffic of the addresses to its node. The default is
                  mode L2.
                nullable: true
                properties:
                  mode:
                    default: L2
                    description: |-
                      L2 answers ARP and neighbour solicitations, Route keeps host routes for a routing daemon
                      to export, and Webhook posts to url.
                    enum:
                    - L2
                    - Route
                    - Webhook
                    type: string
                  table:
                    description: The routing table of mode Route.
                    format: int64
                    maximum: 4294967295.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  url:
                    description: Where mode Webhook posts each address that a proxy takes.
                    maxLength: 2048
                    nullable: true
                    pattern: ^https?://[!-~]+$
                    type: string
                type: object
                x-kubernetes-validations:
                - message: mode Route needs table, and no other mode takes it
                  rule: has(self.table) == (self.mode == 'Route')
                - message: mode Webhook needs url, and no other mode takes it
                  rule: has(self.url) == (self.mode == 'Webhook')
                - message: the tables 253 to 255 are the kernel's; choose another
                  rule: "!has(self.table) || !(self.table in [253, 254, 255])"
              deniedTargets:
                description: >-
                  Targets that are refused, whatever allowedTargets says. The entries have the
                  same forms.
                items:
                  maxLength: 253
                  type: string
                  x-kubernetes-validations:
                  - message: >-
                      write an address, a CIDR with no bits beyond its prefix, or a name in lower
                      case like db.example.com or *.example.com
                    rule: >-
                      isIP(self) || (isCIDR(self) && cidr(self) == cidr(self).masked()) ||
                      self.matches('^([*][.])?([a-z0-9_]([-a-z0-9_]{0,61}[a-z0-9_])?[.])*[a-z]([-a-z0-9]{0,61}[a-z0-9])?[.]?$')
                maxItems: 256
                type: array
              drain:
                description: How long a proxy waits before it exits.
                nullable: true
                properties:
                  closeIdleAfter:
                    description: A drain resets flows that have been idle for this long. The default is never.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    x-kubernetes-validations:
                    - message: write a time of at most 720h, as in 90s or 1m30s
                      rule: duration(self) <= duration('720h')
                  deadline:
                    description: The longest a drain waits. The default is 5m.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    x-kubernetes-validations:
                    - message: write a time of at most 720h, as in 90s or 1m30s
                      rule: duration(self) <= duration('720h')
                  giveUpAfter:
                    description: The quiet time after which a drain gives up on routing. The default is 30s.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    x-kubernetes-validations:
                    - message: write a time of at most 720h, as in 90s or 1m30s
                      rule: duration(self) <= duration('720h')
                  quietPeriod:
                    description: >-
                      How long no new flow may come once a proxy is no longer routed. The default is
                      10s.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    x-kubernetes-validations:
                    - message: write a time of at most 720h, as in 90s or 1m30s
                      rule: duration(self) <= duration('720h')
                type: object
                x-kubernetes-validations:
                - message: deadline must be above zero
                  rule: "!has(self.deadline) || duration(self.deadline) > duration('0s')"
                - message: closeIdleAfter must be above zero; leave it out for never
                  rule: "!has(self.closeIdleAfter) || duration(self.closeIdleAfter) > duration('0s')"
              grants:
                description: >-
                  Which namespaces may use which via and sourceAddress. By default none may use
                  any.
                items:
                  description: Gives some namespaces the use of interfaces and source addresses.
                  properties:
                    namespaces:
                      items:
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                      maxItems: 256
                      minItems: 1
                      type: array
                    sourceAddresses:
                      description: >-
                        The addresses that their EgressServices and EgressPolicies may name as
                        sourceAddress.
                      items:
                        maxLength: 45
                        type: string
                        x-kubernetes-validations:
                        - message: write one IP address
                          rule: isIP(self)
                      maxItems: 256
                      type: array
                    via:
                      description: The interfaces that their EgressServices may name as via.
                      items:
                        pattern: ^[-A-Za-z0-9_.]{1,15}$
                        type: string
                      maxItems: 64
                      type: array
                  required:
                  - namespaces
                  type: object
                maxItems: 256
                type: array
              hostNetwork:
                default: false
                description: >-
                  Run in the node's network namespace, so that targets see its address. It cannot
                  be changed.
                type: boolean
                x-kubernetes-validations:
                - message: hostNetwork is immutable; make another group and move the Services to it
                  rule: self == oldSelf
              kubeAPIServer:
                description: The settings of type kube-apiserver.
                nullable: true
                properties:
                  allowSystem:
                    description: >-
                      The users and groups that begin with "system:" and that a caller may be all the
                      same.
                    items:
                      type: string
                    maxItems: 256
                    type: array
                  clientCASecret:
                    description: >-
                      A Secret in the operator's namespace whose ca.crt vouches for callers. Mode
                      auth needs it.
                    maxLength: 253
                    nullable: true
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  grants:
                    items:
                      description: More groups for some callers.
                      properties:
                        addGroups:
                          items:
                            type: string
                          type: array
                        groups:
                          default: []
                          description: It applies to a certificate with one of these as an O.
                          items:
                            type: string
                          type: array
                        users:
                          default: []
                          description: It applies to a certificate with one of these as its CN.
                          items:
                            type: string
                          type: array
                      required:
                      - addGroups
                      type: object
                    maxItems: 1024
                    type: array
                  hostnames:
                    description: |-
                      The names or addresses by which callers reach the group. The first goes into status.url,
                      and all go into the certificate that the operator issues.
                    items:
                      maxLength: 253
                      pattern: ^[-A-Za-z0-9.:]+$
                      type: string
                    maxItems: 32
                    type: array
                  mode:
                    default: auth
                    description: |-
                      With auth a client certificate tells who calls, and with noauth the caller's own token. It
                      cannot be changed.
                    enum:
                    - auth
                    - noauth
                    type: string
                  tlsSecret:
                    description: |-
                      A Secret in the operator's namespace with tls.crt, tls.key and perhaps ca.crt. Without it
                      the operator issues a certificate.
                    maxLength: 253
                    nullable: true
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                type: object
                x-kubernetes-validations:
                - message: mode noauth checks no certificate; remove clientCASecret, grants and allowSystem
                  rule: >-
                    self.mode == 'auth' || !(has(self.clientCASecret) || has(self.grants) ||
                    has(self.allowSystem))
              maxConnections:
                description: The cap on each Service's maxConnections, and its default.
                format: int32
                maximum: 16777216.0
                minimum: 1.0
                nullable: true
                type: integer
              perNode:
                default: false
                description: Run one proxy on each node that the class allows. It cannot be changed.
                type: boolean
                x-kubernetes-validations:
                - message: perNode is immutable; make another group and move the Services to it
                  rule: self == oldSelf
              proxyClass:
                description: The ProxyClass that shapes the Pods.
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
              replicas:
                default: 2
                description: How many proxies run, unless perNode is set.
                format: int32
                maximum: 1000.0
                minimum: 0.0
                type: integer
              service:
                description: How clients outside reach a group of type ingress or kube-apiserver.
                nullable: true
                properties:
                  annotations:
                    additionalProperties:
                      type: string
                    type: object
                  externalTrafficPolicy:
                    default: Cluster
                    description: >-
                      With Local the proxies see the clients' own addresses, and only their nodes
                      take traffic.
                    enum:
                    - Cluster
                    - Local
                    type: string
                  loadBalancerClass:
                    maxLength: 317
                    minLength: 1
                    nullable: true
                    type: string
                  loadBalancerSourceRanges:
                    description: The CIDRs that the balancer admits. The default is anyone.
                    items:
                      maxLength: 49
                      type: string
                      x-kubernetes-validations:
                      - message: write a CIDR with no bits beyond its prefix
                        rule: (isCIDR(self) && cidr(self) == cidr(self).masked())
                    maxItems: 256
                    type: array
                  protocols:
                    description: |-
                      The protocols that teams may publish. The default is TCP for a LoadBalancer, since many
                      take no further change once they have ports of both, and both for a NodePort.
                    items:
                      enum:
                      - TCP
                      - UDP
                      type: string
                    maxItems: 2
                    minItems: 1
                    type: array
                  type:
                    description: The default is LoadBalancer for ingress, and ClusterIP for kube-apiserver.
                    enum:
                    - ClusterIP
                    - NodePort
                    - LoadBalancer
                    - null
                    nullable: true
                    type: string
                type: object
              type:
                default: egress
                description: What the proxies do. It cannot be changed.
                enum:
                - egress
                - ingress
                - kube-apiserver
                type: string
                x-kubernetes-validations:
                - message: type is immutable; make another group
                  rule: self == oldSelf
            type: object
            x-kubernetes-validations:
            - message: "hostNetwork needs perNode: true, since a Pod must be replaced on its own node"
              rule: "!self.hostNetwork || self.perNode"
            - message: hostNetwork is for type egress; set service.type to be reached at the nodes
              rule: "!self.hostNetwork || self.type == 'egress'"
            - message: "addresses and announce need perNode: true and hostNetwork: true"
              rule: self.hostNetwork || !(has(self.addresses) || has(self.announce))
            - message: allowPolicies needs addresses, since the agents send to those
              rule: "!has(self.allowPolicies) || !self.allowPolicies || (has(self.addresses) && size(self.addresses) > 0)"
            - message: service is for the types ingress and kube-apiserver
              rule: "!has(self.service) || self.type != 'egress'"
            - message: type ingress needs a service.type of LoadBalancer or NodePort
              rule: >-
                self.type != 'ingress' || !has(self.service) || !has(self.service.type) ||
                self.service.type != 'ClusterIP'
            - message: "kubeAPIServer needs type: kube-apiserver"
              rule: "!has(self.kubeAPIServer) || self.type == 'kube-apiserver'"
            - message: >-
                allowedNamespaces, allowedTargets and maxConnections limit Services, and type
                kube-apiserver has none
              rule: >-
                self.type != 'kube-apiserver' || !(has(self.allowedNamespaces) ||
                has(self.allowedTargets) || has(self.maxConnections))
            - message: deniedTargets and grants are for type egress
              rule: self.type == 'egress' || !(has(self.deniedTargets) || has(self.grants))
            - message: "type ingress needs allowedNamespaces: list the namespaces that may publish at its address"
              optionalOldSelf: true
              rule: >-
                self.type != 'ingress' || has(self.allowedNamespaces) || (oldSelf.hasValue() &&
                !has(oldSelf.value().allowedNamespaces))
            - message: "service.loadBalancerSourceRanges needs service.type: LoadBalancer"
              rule: "!has(self.service) || !has(self.service.loadBalancerSourceRanges) || (has(self.service.type) ? self.service.type == 'LoadBalancer' : self.type == 'ingress')"
            - message: service.protocols is for type ingress
              rule: "!has(self.service) || !has(self.service.protocols) || self.type == 'ingress'"
            - message: >-
                kubeAPIServer.mode is immutable, since callers would lose their identity; make
                another group
              rule: "(has(self.kubeAPIServer) ? self.kubeAPIServer.mode : 'auth') == (has(oldSelf.kubeAPIServer) ? oldSelf.kubeAPIServer.mode : 'auth')"
          status:
            nullable: true
            properties:
              addresses:
                description: The floating addresses that are in force, and where they are.
                items:
                  properties:
                    address:
                      type: string
                    node:
                      description: The node of the proxy that owns it, while one does.
                      nullable: true
                      type: string
                  required:
                  - address
                  type: object
                type: array
              caBundle:
                description: The CA of its certificate, as PEM.
                nullable: true
                type: string
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this is about.
                      format: int64
                      type: integer
                    reason:
                      type: string
                    status:
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - observedGeneration
                  - reason
                  - status
                  - type
                  type: object
                type: array
              configHash:
                description: The hash of the group's current config, as a proxy's /status shows it.
                nullable: true
                type: string
              configuredReplicas:
                default: 0
                description: How many Pods have applied that config.
                format: int32
                type: integer
              desiredReplicas:
                default: 0
                description: How many Pods there should be.
                format: int32
                type: integer
              namespace:
                description: Where the Pods run.
                nullable: true
                type: string
              observedGeneration:
                format: int64
                nullable: true
                type: integer
              readyReplicas:
                default: 0
                format: int32
                type: integer
              replicas:
                default: 0
                description: How many Pods there are.
                format: int32
                type: integer
              selector:
                description: The label selector of the Pods.
                nullable: true
                type: string
              serverName:
                description: >-
                  A name in the certificate that the operator has issued, for kubectl's
                  tls-server-name.
                nullable: true
                type: string
              sourceAddresses:
                description: "The addresses that targets see: the floating ones, or else the proxies' own."
                items:
                  type: string
                type: array
              updatedReplicas:
                default: 0
                description: How many Pods are as the group and its class now say.
                format: int32
                type: integer
              url:
                description: Where a group of type kube-apiserver serves the API.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: ProxyGroup
        type: object
        x-kubernetes-validations:
        - message: the name becomes a label, so it has at most 63 characters and no dot
          rule: self.metadata.name.matches('^[a-z0-9][-a-z0-9]{0,62}$')
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: proxyclasses.outfall.dev
spec:
  group: outfall.dev
  names:
    categories:
    - outfall
    kind: ProxyClass
    plural: proxyclasses
    singular: proxyclass
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.image
      name: Image
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: What a group's Pods look like. Each group that uses it says whether it fits.
        properties:
          spec:
            properties:
              affinity:
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              annotations:
                additionalProperties:
                  type: string
                description: Of the Pods.
                type: object
              env:
                description: More variables for the proxy's container.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              extraContainers:
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              extraInitContainers:
                description: "A tunnel belongs here, with restartPolicy: Always, so that it outlives the drain."
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              extraVolumeMounts:
                description: For the proxy's container.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              extraVolumes:
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              flows:
                description: The size of each proxy's flow table. The default is 262144.
                format: int32
                maximum: 16777216.0
                minimum: 16.0
                nullable: true
                type: integer
              httpPort:
                description: For health checks and metrics. The default is 9002. Listen ports begin at 10000.
                format: int32
                maximum: 9999.0
                minimum: 1024.0
                nullable: true
                type: integer
              image:
                description: >-
                  The proxy's image. The default is the operator's. A change is an upgrade in
                  place.
                maxLength: 512
                minLength: 1
                nullable: true
                pattern: ^[!-~]+$
                type: string
              imagePullPolicy:
                nullable: true
                pattern: ^(Always|IfNotPresent|Never)$
                type: string
              imagePullSecrets:
                description: As in a Pod. The default is the operator's.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              labels:
                additionalProperties:
                  type: string
                description: Of the Pods.
                type: object
              metrics:
                nullable: true
                properties:
                  enabled:
                    default: false
                    description: Make a headless Service that lists each of the group's Pods once, for scraping.
                    type: boolean
                  labels:
                    additionalProperties:
                      type: string
                    description: Of that Service.
                    type: object
                  public:
                    default: false
                    description: >-
                      Show status and metrics to callers that do not send the UID of the Pod as their
                      key.
                    type: boolean
                type: object
              nodeSelector:
                additionalProperties:
                  type: string
                type: object
              podSecurityContext:
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              priorityClassName:
                nullable: true
                type: string
              resources:
                description: Of the proxy's container. Unless memory is given, it is derived from flows.
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              runtimeClassName:
                nullable: true
                type: string
              securityContext:
                description: Merged over the proxy container's.
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              tolerations:
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              topologySpreadConstraints:
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
            type: object
        required:
        - spec
        title: ProxyClass
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: egressservices.outfall.dev
spec:
  group: outfall.dev
  names:
    categories:
    - outfall
    kind: EgressService
    plural: egressservices
    shortNames:
    - egress
    singular: egressservice
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.proxyGroup
      name: Group
      type: string
    - jsonPath: .spec.target
      name: Target
      type: string
    - jsonPath: .status.proxies
      name: Proxies
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type!="Ready")].reason
      name: Warning
      type: string
    - jsonPath: .status.address
      name: Address
      type: string
    - jsonPath: .status.source
      name: Source
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A target outside the cluster, which workloads reach as NAME.NAMESPACE.svc.
        properties:
          spec:
            properties:
              allowFrom:
                description: |-
                  Who may connect: CIDRs, and entries like {namespace: NAME} for a namespace's Pods. In a group
                  with allowPolicies such an entry may have a podSelector. Absent admits the Pods of this
                  namespace, and empty admits nobody.
                items:
                  anyOf:
                  - maxProperties: 1
                    required:
                    - namespace
                  - maxProperties: 1
                    required:
                    - podSelector
                  - maxProperties: 2
                    required:
                    - namespace
                    - podSelector
                  maxLength: 49
                  pattern: ^([0-9]{1,3}(\.[0-9]{1,3}){3}|[0-9A-Fa-f]*:[0-9A-Fa-f:.]+)(/[0-9]{1,3})?$
                  properties:
                    namespace:
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    podSelector:
                      properties:
                        matchExpressions:
                          items:
                            properties:
                              key:
                                maxLength: 317
                                minLength: 1
                                type: string
                              operator:
                                enum:
                                - In
                                - NotIn
                                - Exists
                                - DoesNotExist
                                type: string
                              values:
                                description: In and NotIn need some, and the other operators take none.
                                items:
                                  maxLength: 63
                                  type: string
                                maxItems: 64
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                          maxItems: 32
                          type: array
                        matchLabels:
                          additionalProperties:
                            maxLength: 63
                            type: string
                          maxProperties: 32
                          type: object
                      type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxItems: 256
                nullable: true
                type: array
              maxConnections:
                description: The most connections that each proxy carries for it. The group may cap it.
                format: int32
                maximum: 16777216.0
                minimum: 1.0
                nullable: true
                type: integer
              ports:
                items:
                  properties:
                    name:
                      description: The default is as in tcp-5432.
                      maxLength: 63
                      nullable: true
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                      x-kubernetes-validations:
                      - message: the name health is taken by the proxies' own port
                        rule: self != 'health'
                    port:
                      description: The port that clients dial.
                      format: int32
                      maximum: 65535.0
                      minimum: 1.0
                      type: integer
                    protocol:
                      default: TCP
                      enum:
                      - TCP
                      - UDP
                      type: string
                    targetPort:
                      description: The port on the target. The default is port.
                      format: int32
                      maximum: 65535.0
                      minimum: 1.0
                      nullable: true
                      type: integer
                  required:
                  - port
                  type: object
                maxItems: 64
                minItems: 1
                type: array
                x-kubernetes-validations:
                - message: a port is listed twice with one protocol
                  rule: self.all(a, self.exists_one(b, a.port == b.port && a.protocol == b.protocol))
                - message: two ports have one name
                  rule: self.all(a, !has(a.name) || self.exists_one(b, has(b.name) && a.name == b.name))
              proxyGroup:
                description: The ProxyGroup that carries the traffic.
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                type: string
              sourceAddress:
                description: |-
                  The address that the target sees. The group must grant it. In a group with addresses it is
                  one of those, and in another only the proxies that have it get connections.
                maxLength: 45
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: write one IP address
                  rule: isIP(self)
              target:
                description: An IP address or a DNS name.
                maxLength: 254
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: write an IP address or a DNS name, with no scheme and no port
                  rule: isIP(self) || self.matches('^([A-Za-z0-9_][-A-Za-z0-9_]*[.]?)+$')
                - message: a target cannot be loopback, link-local, multicast or unspecified
                  rule: "!isIP(self) || ip(self).isGlobalUnicast()"
              via:
                description: The only interface that its packets may leave by. The group must grant it.
                nullable: true
                pattern: ^[-A-Za-z0-9_.]{1,15}$
                type: string
            required:
            - ports
            - proxyGroup
            - target
            type: object
          status:
            nullable: true
            properties:
              address:
                description: What clients dial, as HOST:PORT with the first of its ports.
                nullable: true
                type: string
              clusterIPs:
                description: While it is wrapped, the addresses that its name resolves to.
                items:
                  type: string
                type: array
              conditions:
                description: >-
                  Ready comes first. Each of the others tells of a problem, and is there only
                  while that lasts.
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this is about.
                      format: int64
                      type: integer
                    reason:
                      type: string
                    status:
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - observedGeneration
                  - reason
                  - status
                  - type
                  type: object
                type: array
              observedGeneration:
                format: int64
                nullable: true
                type: integer
              ports:
                description: Where the proxies listen for each port.
                items:
                  properties:
                    listenPort:
                      format: int32
                      maximum: 65535.0
                      minimum: 0.0
                      type: integer
                    port:
                      format: int32
                      maximum: 65535.0
                      minimum: 0.0
                      type: integer
                    protocol:
                      enum:
                      - TCP
                      - UDP
                      type: string
                  required:
                  - listenPort
                  - port
                  - protocol
                  type: object
                type: array
              proxies:
                default: 0
                description: How many proxies serve it.
                format: int32
                type: integer
              proxyGroup:
                description: >-
                  While it is wrapped, the group that carries it. In a move that is still the old
                  one.
                nullable: true
                type: string
              source:
                description: |-
                  The source address that the target sees, or several with commas between them. Where they
                  are not fixed, or more than four, it says in words whose they are.
                nullable: true
                type: string
              wrapped:
                description: >-
                  The agents wrap its clients' packets, and tell the proxies which Pods allowFrom
                  names.
                type: boolean
            type: object
        required:
        - spec
        title: EgressService
        type: object
        x-kubernetes-validations:
        - message: >-
            the name becomes a Service's, so it has at most 63 characters, no dot, and a
            letter first
          rule: self.metadata.name.matches('^[a-z][-a-z0-9]{0,62}$')
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: ingressservices.outfall.dev
spec:
  group: outfall.dev
  names:
    categories:
    - outfall
    kind: IngressService
    plural: ingressservices
    singular: ingressservice
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.proxyGroup
      name: Group
      type: string
    - jsonPath: .spec.service
      name: Service
      type: string
    - jsonPath: .status.entrances[0].address
      name: Address
      type: string
    - jsonPath: .status.proxies
      name: Proxies
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type!="Ready")].reason
      name: Warning
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A Service of this namespace, which clients outside reach at a group's address.
        properties:
          spec:
            properties:
              allowFrom:
                description: |-
                  The CIDRs or addresses that may connect. Absent admits anyone, and empty admits nobody. The
                  group needs externalTrafficPolicy: Local, or its proxies would see only the nodes.
                items:
                  maxLength: 49
                  type: string
                  x-kubernetes-validations:
                  - message: write an address, or a CIDR with no bits beyond its prefix
                    rule: isIP(self) || (isCIDR(self) && cidr(self) == cidr(self).masked())
                maxItems: 256
                type: array
              maxConnections:
                description: The most connections that each proxy carries for it. The group may cap it.
                format: int32
                maximum: 16777216.0
                minimum: 1.0
                nullable: true
                type: integer
              ports:
                description: |-
                  Each port is one of the group's address, and its targetPort one of that Service. It is
                  required. A resource that was stored without it keeps the ports that it has.
                items:
                  properties:
                    name:
                      description: The default is as in tcp-5432.
                      maxLength: 63
                      nullable: true
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                      x-kubernetes-validations:
                      - message: the name health is taken by the proxies' own port
                        rule: self != 'health'
                    port:
                      description: The port that clients dial.
                      format: int32
                      maximum: 65535.0
                      minimum: 1.0
                      type: integer
                    protocol:
                      default: TCP
                      enum:
                      - TCP
                      - UDP
                      type: string
                    targetPort:
                      description: The port on the target. The default is port.
                      format: int32
                      maximum: 65535.0
                      minimum: 1.0
                      nullable: true
                      type: integer
                  required:
                  - port
                  type: object
                maxItems: 64
                minItems: 1
                nullable: true
                type: array
                x-kubernetes-validations:
                - message: a port is listed twice with one protocol
                  rule: self.all(a, self.exists_one(b, a.port == b.port && a.protocol == b.protocol))
                - message: two ports have one name
                  rule: self.all(a, !has(a.name) || self.exists_one(b, has(b.name) && a.name == b.name))
              proxyGroup:
                description: The ProxyGroup, of type ingress, that carries the traffic.
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                type: string
              service:
                description: The name of a Service in this namespace. It needs a ClusterIP.
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                type: string
            required:
            - proxyGroup
            - service
            type: object
            x-kubernetes-validations:
            - message: "ports is required: list each port to publish"
              optionalOldSelf: true
              rule: has(self.ports) || (oldSelf.hasValue() && !has(oldSelf.value().ports))
          status:
            nullable: true
            properties:
              conditions:
                description: >-
                  Ready comes first. Each of the others tells of a problem, and is there only
                  while that lasts.
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this is about.
                      format: int64
                      type: integer
                    reason:
                      type: string
                    status:
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - observedGeneration
                  - reason
                  - status
                  - type
                  type: object
                type: array
              entrances:
                description: Where clients reach each port.
                items:
                  properties:
                    address:
                      description: HOST:PORT at the balancer, or with a NodePort at one of the nodes.
                      nullable: true
                      type: string
                    nodePort:
                      format: int32
                      nullable: true
                      type: integer
                    port:
                      format: int32
                      maximum: 65535.0
                      minimum: 0.0
                      type: integer
                    protocol:
                      enum:
                      - TCP
                      - UDP
                      type: string
                  required:
                  - port
                  - protocol
                  type: object
                type: array
              observedGeneration:
                format: int64
                nullable: true
                type: integer
              ports:
                description: Where the proxies listen for each port.
                items:
                  properties:
                    listenPort:
                      format: int32
                      maximum: 65535.0
                      minimum: 0.0
                      type: integer
                    port:
                      format: int32
                      maximum: 65535.0
                      minimum: 0.0
                      type: integer
                    protocol:
                      enum:
                      - TCP
                      - UDP
                      type: string
                  required:
                  - listenPort
                  - port
                  - protocol
                  type: object
                type: array
              proxies:
                default: 0
                description: How many proxies serve it.
                format: int32
                type: integer
            type: object
        required:
        - spec
        title: IngressService
        type: object
        x-kubernetes-validations:
        - message: the name becomes a label, so it has at most 63 characters and no dot
          rule: self.metadata.name.matches('^[a-z0-9][-a-z0-9]{0,62}$')
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: egresspolicies.outfall.dev
spec:
  group: outfall.dev
  names:
    categories:
    - outfall
    kind: EgressPolicy
    plural: egresspolicies
    singular: egresspolicy
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.proxyGroup
      name: Group
      type: string
    - jsonPath: .status.pods
      name: Pods
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Overlapped")].status
      name: Overlapped
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type!="Ready")].reason
      name: Warning
      type: string
    - jsonPath: .status.source
      name: Source
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Sends what some Pods of this namespace send to some destinations through a
          group.
        properties:
          spec:
            properties:
              podSelector:
                description: The Pods whose connections it takes. {} selects all.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          maxLength: 317
                          minLength: 1
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: In and NotIn need some, and the other operators take none.
                          items:
                            maxLength: 63
                            type: string
                          maxItems: 64
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    maxItems: 32
                    type: array
                  matchLabels:
                    additionalProperties:
                      maxLength: 63
                      type: string
                    maxProperties: 32
                    type: object
                type: object
              proxyGroup:
                description: The ProxyGroup that carries the traffic. It needs addresses and allowPolicies.
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                type: string
              sourceAddress:
                description: >-
                  The one of the group's addresses that targets see. The default is the first of
                  the family.
                maxLength: 45
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: write one IP address
                  rule: isIP(self)
              to:
                description: The destinations that they reach through the group.
                items:
                  properties:
                    cidr:
                      description: A network, as in 203.0.113.0/24.
                      maxLength: 49
                      type: string
                      x-kubernetes-validations:
                      - message: write a CIDR with no bits beyond its prefix
                        rule: (isCIDR(self) && cidr(self) == cidr(self).masked())
                    except:
                      description: The parts of cidr that are left out.
                      items:
                        maxLength: 49
                        type: string
                        x-kubernetes-validations:
                        - message: write a CIDR with no bits beyond its prefix
                          rule: (isCIDR(self) && cidr(self) == cidr(self).masked())
                      maxItems: 32
                      type: array
                    host:
                      description: A DNS name, or *.DOMAIN for every name under a domain but not the domain itself.
                      maxLength: 253
                      type: string
                      x-kubernetes-validations:
                      - messageExpression: >-
                          self + ' is no DNS name; write it as in api.example.com or *.example.com, and
                          an address as a cidr'
                        rule: >-
                          self.lowerAscii().matches('^([*][.])?([a-z0-9_]([-a-z0-9_]{0,61}[a-z0-9_])?[.])*[a-z]([-a-z0-9]{0,61}[a-z0-9])?[.]?$')
                    ports:
                      description: The default is every port of TCP and UDP, and ping.
                      items:
                        properties:
                          port:
                            format: int32
                            maximum: 65535.0
                            minimum: 1.0
                            type: integer
                          protocol:
                            default: TCP
                            enum:
                            - TCP
                            - UDP
                            type: string
                        required:
                        - port
                        type: object
                      maxItems: 32
                      type: array
                  type: object
                  x-kubernetes-validations:
                  - message: write either cidr or host
                    rule: has(self.cidr) != has(self.host)
                  - message: each entry of except must be a smaller part of cidr
                    rule: "!has(self.except) || (has(self.cidr) && self.except.all(e, !isCIDR(e) || !isCIDR(self.cidr) || (e != self.cidr && cidr(self.cidr).containsCIDR(e))))"
                maxItems: 256
                minItems: 1
                type: array
            required:
            - podSelector
            - proxyGroup
            - to
            type: object
          status:
            nullable: true
            properties:
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this is about.
                      format: int64
                      type: integer
                    reason:
                      type: string
                    status:
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - observedGeneration
                  - reason
                  - status
                  - type
                  type: object
                type: array
              number:
                description: >-
                  What the agents call it towards the group's proxies. A policy that is refused
                  has none.
                format: int32
                maximum: 65535.0
                minimum: 1.0
                nullable: true
                type: integer
              observedGeneration:
                format: int64
                nullable: true
                type: integer
              pods:
                default: 0
                description: How many Pods it selects. It may be some seconds behind.
                format: int32
                type: integer
              source:
                description: >-
                  The source address that the destinations see. With one for each family, a comma
                  parts them.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: EgressPolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: clusteregresspolicies.outfall.dev
spec:
  group: outfall.dev
  names:
    categories:
    - outfall
    kind: ClusterEgressPolicy
    plural: clusteregresspolicies
    singular: clusteregresspolicy
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.proxyGroup
      name: Group
      type: string
    - jsonPath: .status.pods
      name: Pods
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Overlapped")].status
      name: Overlapped
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type!="Ready")].reason
      name: Warning
      type: string
    - jsonPath: .status.source
      name: Source
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: An EgressPolicy for the Pods of several namespaces, which wins over their own.
        properties:
          spec:
            properties:
              namespaceSelector:
                description: The namespaces whose Pods it selects from. {} selects all.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          maxLength: 317
                          minLength: 1
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: In and NotIn need some, and the other operators take none.
                          items:
                            maxLength: 63
                            type: string
                          maxItems: 64
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    maxItems: 32
                    type: array
                  matchLabels:
                    additionalProperties:
                      maxLength: 63
                      type: string
                    maxProperties: 32
                    type: object
                type: object
              podSelector:
                description: The Pods whose connections it takes. {} selects all.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          maxLength: 317
                          minLength: 1
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: In and NotIn need some, and the other operators take none.
                          items:
                            maxLength: 63
                            type: string
                          maxItems: 64
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    maxItems: 32
                    type: array
                  matchLabels:
                    additionalProperties:
                      maxLength: 63
                      type: string
                    maxProperties: 32
                    type: object
                type: object
              proxyGroup:
                description: The ProxyGroup that carries the traffic. It needs addresses and allowPolicies.
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                type: string
              sourceAddress:
                description: >-
                  The one of the group's addresses that targets see. The default is the first of
                  the family.
                maxLength: 45
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: write one IP address
                  rule: isIP(self)
              to:
                description: The destinations that they reach through the group.
                items:
                  properties:
                    cidr:
                      description: A network, as in 203.0.113.0/24.
                      maxLength: 49
                      type: string
                      x-kubernetes-validations:
                      - message: write a CIDR with no bits beyond its prefix
                        rule: (isCIDR(self) && cidr(self) == cidr(self).masked())
                    except:
                      description: The parts of cidr that are left out.
                      items:
                        maxLength: 49
                        type: string
                        x-kubernetes-validations:
                        - message: write a CIDR with no bits beyond its prefix
                          rule: (isCIDR(self) && cidr(self) == cidr(self).masked())
                      maxItems: 32
                      type: array
                    host:
                      description: A DNS name, or *.DOMAIN for every name under a domain but not the domain itself.
                      maxLength: 253
                      type: string
                      x-kubernetes-validations:
                      - messageExpression: >-
                          self + ' is no DNS name; write it as in api.example.com or *.example.com, and
                          an address as a cidr'
                        rule: >-
                          self.lowerAscii().matches('^([*][.])?([a-z0-9_]([-a-z0-9_]{0,61}[a-z0-9_])?[.])*[a-z]([-a-z0-9]{0,61}[a-z0-9])?[.]?$')
                    ports:
                      description: The default is every port of TCP and UDP, and ping.
                      items:
                        properties:
                          port:
                            format: int32
                            maximum: 65535.0
                            minimum: 1.0
                            type: integer
                          protocol:
                            default: TCP
                            enum:
                            - TCP
                            - UDP
                            type: string
                        required:
                        - port
                        type: object
                      maxItems: 32
                      type: array
                  type: object
                  x-kubernetes-validations:
                  - message: write either cidr or host
                    rule: has(self.cidr) != has(self.host)
                  - message: each entry of except must be a smaller part of cidr
                    rule: "!has(self.except) || (has(self.cidr) && self.except.all(e, !isCIDR(e) || !isCIDR(self.cidr) || (e != self.cidr && cidr(self.cidr).containsCIDR(e))))"
                maxItems: 256
                minItems: 1
                type: array
            required:
            - namespaceSelector
            - podSelector
            - proxyGroup
            - to
            type: object
          status:
            nullable: true
            properties:
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this is about.
                      format: int64
                      type: integer
                    reason:
                      type: string
                    status:
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - observedGeneration
                  - reason
                  - status
                  - type
                  type: object
                type: array
              number:
                description: >-
                  What the agents call it towards the group's proxies. A policy that is refused
                  has none.
                format: int32
                maximum: 65535.0
                minimum: 1.0
                nullable: true
                type: integer
              observedGeneration:
                format: int64
                nullable: true
                type: integer
              pods:
                default: 0
                description: How many Pods it selects. It may be some seconds behind.
                format: int32
                type: integer
              source:
                description: >-
                  The source address that the destinations see. With one for each family, a comma
                  parts them.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: ClusterEgressPolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
