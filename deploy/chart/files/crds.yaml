apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: wireguards.vpn.wireguard-operator.io
spec:
  group: vpn.wireguard-operator.io
  names:
    kind: Wireguard
    listKind: WireguardList
    plural: wireguards
    singular: wireguard
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.status
      name: Status
      type: string
    - jsonPath: .status.address
      name: Address
      type: string
    - jsonPath: .status.tunnel
      name: Tunnel
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.gateway
      name: Gateway
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A VPN network, served by the gateway nodes.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: A VPN network, served by the gateway nodes.
            properties:
              address:
                description: >-
                  The host that clients connect to. An IP address is also the Service's
                  loadBalancerIP.
                type: string
              agent:
                description: "Has no effect: set resources on the DaemonSet."
                properties:
                  resources:
                    description: The container's resources.
                    properties:
                      claims:
                        description: The pod's resource claims that the container uses.
                        items:
                          properties:
                            name:
                              description: The claim's name.
                              type: string
                          required:
                          - name
                          type: object
                        type: array
                        x-kubernetes-list-map-keys:
                        - name
                        x-kubernetes-list-type: map
                      limits:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                        description: The most that the container may use.
                        type: object
                      requests:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                        description: What the container is guaranteed.
                        type: object
                    type: object
                type: object
              agentListenPort:
                description: >-
                  The UDP port that gateways listen on. The default is the first free one from
                  51820.
                format: int32
                maximum: 65535
                minimum: 0
                type: integer
              allowedIPs:
                description: |-
                  What clients send through the tunnel, for peers that set none. With auto, that is what each
                  peer may reach.
                type: string
              clusterRoutes:
                description: |-
                  Routes the pools and the peers' routes from every node to the active gateway, within the
                  ranges that the install settings allow.
                type: boolean
              defaultAction:
                description: "What happens to a connection that no rule matches: Accept (the default) or Reject."
                enum:
                - ACCEPT
                - REJECT
                - Accept
                - Reject
                type: string
              directPath:
                description: Set to false to send every packet through the node's routing and netfilter.
                type: boolean
              dns:
                description: >-
                  DNS servers for client configs, separated by commas. The default is the
                  cluster's DNS.
                type: string
              dnsSearchDomain:
                description: The search domain for client configs.
                type: string
              egressNetworkPolicies:
                description: The egress rules of peers that set none of their own.
                items:
                  properties:
                    action:
                      description: What to do with a packet that matches. The default is to reject it.
                      enum:
                      - ACCEPT
                      - REJECT
                      - Accept
                      - Reject
                      type: string
                    protocol:
                      description: The protocol to match. With a port and no protocol, TCP and UDP match.
                      enum:
                      - TCP
                      - UDP
                      - ICMP
                      type: string
                    to:
                      description: The destination to match, as the client addressed it.
                      properties:
                        endPort:
                          description: The last port of a range that starts at port.
                          format: int32
                          maximum: 65535
                          minimum: 0
                          type: integer
                        ip:
                          description: An address or a prefix.
                          pattern: >-
                            ^\s*(?<an_address_or_a_prefix_and_no_host_name>([0-9.]+|[0-9a-fA-F]*:[0-9a-fA-F:.]*)(/[0-9.]+)?)?\s*$
                          type: string
                        port:
                          description: A TCP or UDP port.
                          format: int32
                          maximum: 65535
                          minimum: 0
                          type: integer
                        service:
                          description: A Service to match in place of ip. The rule follows the Service's cluster IPs.
                          properties:
                            name:
                              description: The Service's name.
                              type: string
                            namespace:
                              description: The Service's namespace. The default is that of the object that has the rule.
                              type: string
                          type: object
                      type: object
                  type: object
                type: array
              enableIpForwardOnPodInit:
                description: "Has no effect: the DaemonSet turns forwarding on."
                type: boolean
              externalAddress:
                description: >-
                  The host that clients connect to. It wins over address and does not affect the
                  Service.
                type: string
              externalPort:
                description: >-
                  The port that clients connect to, when something in front of the Service
                  changes it.
                format: int32
                maximum: 65535
                minimum: 0
                type: integer
              floatingAddress:
                description: |-
                  An address on the gateways' link that the active gateway holds, or one of each family with a
                  comma between. Clients connect to it, unless externalAddress or address is set.
                pattern: >-
                  ^\s*(?<one_or_two_addresses_with_no_prefix_length>[0-9a-fA-F:.]+(\s*,\s*[0-9a-fA-F:.]+)?)?\s*$
                type: string
              flowLog:
                description: Adds each flow and each rejection to the history.
                type: boolean
              gatewayAddress:
                description: |-
                  The gateway's address in a pool, or one of each family with a comma between. The default is
                  the pool's first host address.
                pattern: >-
                  ^\s*(?<one_or_two_addresses_with_no_prefix_length>[0-9a-fA-F:.]+(\s*,\s*[0-9a-fA-F:.]+)?)?\s*$
                type: string
              gatewayMode:
                description: |-
                  ActiveStandby (the default) sends clients to one gateway, and ActiveActive to all.
                  ActiveActive needs peerIsolation, and no peer may have routes.
                pattern: ^\s*(?<one_of>ActiveStandby|ActiveActive)?\s*$
                type: string
              ipv6Only:
                description: Gives peers no IPv4 address. Needs peerCIDRv6.
                type: boolean
              masquerade:
                description: >-
                  Whether peers' packets leave the gateway with the gateway's address as their
                  source.
                properties:
                  address:
                    description: |-
                      The source of masqueraded flows: an address on the gateways' link, or one of each family with
                      a comma between. It moves with the active gateway, so those flows outlive a failover.
                    pattern: >-
                      ^\s*(?<one_or_two_addresses_with_no_prefix_length>[0-9a-fA-F:.]+(\s*,\s*[0-9a-fA-F:.]+)?)?\s*$
                    type: string
                  enabled:
                    description: |-
                      Set to false to keep peers' source addresses. The hosts that they reach must route the pool
                      to the gateway.
                    type: boolean
                  exclude:
                    description: Destination prefixes for which peers keep their source addresses.
                    items:
                      type: string
                    type: array
                type: object
              metric:
                description: "Has no effect: there is no metrics container."
                properties:
                  resources:
                    description: The container's resources.
                    properties:
                      claims:
                        description: The pod's resource claims that the container uses.
                        items:
                          properties:
                            name:
                              description: The claim's name.
                              type: string
                          required:
                          - name
                          type: object
                        type: array
                        x-kubernetes-list-map-keys:
                        - name
                        x-kubernetes-list-type: map
                      limits:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                        description: The most that the container may use.
                        type: object
                      requests:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                        description: What the container is guaranteed.
                        type: object
                    type: object
                type: object
              mtu:
                description: The tunnel's MTU. Client configs name it only when it is set.
                pattern: ^\s*(?<a_number_in_quotes>[0-9]+)?\s*$
                type: string
              nodeSelector:
                additionalProperties:
                  type: string
                description: Node labels that narrow which gateways serve this network.
                type: object
              peerCIDR:
                description: The IPv4 pool, 10.8.0.0/24 by default.
                pattern: ^\s*(?<an_IPv4_prefix>([0-9]+[.]){3}[0-9]+/[0-9]+)?\s*$
                type: string
              peerCIDRv6:
                description: The IPv6 pool. Without it peers have no IPv6 address.
                pattern: ^\s*(?<an_IPv6_prefix>[0-9a-fA-F]*:[0-9a-fA-F:.]+/[0-9]+)?\s*$
                type: string
              peerDomain:
                description: |-
                  Makes the gateway the clients' DNS server. It answers for <peer>.<peerDomain>, and passes other
                  names on to the servers in dns.
                pattern: ^\s*(?<a_DNS_name>[A-Za-z0-9_][A-Za-z0-9._-]*)?\s*$
                type: string
              peerIsolation:
                description: Keeps peers from reaching each other.
                type: boolean
              persistentKeepalive:
                description: Seconds between keepalives in client configs, for peers that set none.
                format: int32
                maximum: 65535
                minimum: 0
                type: integer
              port:
                description: The Service's node port. This is not the port that gateways listen on.
                format: int32
                maximum: 65535
                minimum: 0
                type: integer
              serviceAnnotations:
                additionalProperties:
                  type: string
                description: Annotations for the Service.
                type: object
              servicePort:
                description: The Service's UDP port, 51820 by default.
                format: int32
                maximum: 65535
                minimum: 0
                type: integer
              serviceType:
                description: LoadBalancer (the default), NodePort or ClusterIP.
                pattern: ^\s*(?<one_of>LoadBalancer|NodePort|ClusterIP)?\s*$
                type: string
              tolerations:
                description: "Has no effect: set tolerations on the DaemonSet."
                items:
                  properties:
                    effect:
                      description: The taint's effect.
                      type: string
                    key:
                      description: The taint's key.
                      type: string
                    operator:
                      description: Exists or Equal.
                      type: string
                    tolerationSeconds:
                      description: How long a NoExecute taint is tolerated.
                      format: int64
                      type: integer
                    value:
                      description: The taint's value.
                      type: string
                  type: object
                type: array
              tunnel:
                description: WireGuard over WebSocket.
                properties:
                  dualMode:
                    description: Serves plain UDP beside the tunnel.
                    type: boolean
                  enabled:
                    description: Turns the tunnel on.
                    type: boolean
                  image:
                    description: The tunnel program's image.
                    type: string
                  port:
                    default: 443
                    description: The tunnel's TCP port.
                    format: int32
                    type: integer
                  resources:
                    description: The tunnel container's resources.
                    properties:
                      claims:
                        description: The pod's resource claims that the container uses.
                        items:
                          properties:
                            name:
                              description: The claim's name.
                              type: string
                          required:
                          - name
                          type: object
                        type: array
                        x-kubernetes-list-map-keys:
                        - name
                        x-kubernetes-list-type: map
                      limits:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                        description: The most that the container may use.
                        type: object
                      requests:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                        description: What the container is guaranteed.
                        type: object
                    type: object
                  type:
                    default: wstunnel
                    description: The tunnel program.
                    enum:
                    - wstunnel
                    type: string
                type: object
              useWgUserspaceImplementation:
                description: Uses the userspace device even where the kernel has WireGuard.
                type: boolean
            type: object
          status:
            default:
              observedGeneration: -1
            description: The network as the controller last saw it.
            properties:
              accepted:
                description: The last valid settings. Gateways program these, not the spec.
                properties:
                  activeActive:
                    description: Whether clients are sent to every gateway.
                    type: boolean
                  allowedIPs:
                    description: The default AllowedIPs in client configs.
                    type: string
                  clusterRoutes:
                    description: Whether every node is to route the network's prefixes to its gateway.
                    type: boolean
                  directPath:
                    description: Whether offloaded flows skip routing and netfilter.
                    type: boolean
                  dns:
                    description: >-
                      The DNS servers in client configs, or with a peerDomain those that the gateway
                      asks.
                    type: string
                  dnsSearchDomain:
                    description: The search domain in client configs.
                    type: string
                  dualMode:
                    description: Whether plain UDP is served beside the tunnel.
                    type: boolean
                  egressNetworkPolicies:
                    description: The egress rules of peers that set none of their own.
                    items:
                      properties:
                        action:
                          description: What to do with a packet that matches. The default is to reject it.
                          enum:
                          - ACCEPT
                          - REJECT
                          - Accept
                          - Reject
                          type: string
                        protocol:
                          description: The protocol to match. With a port and no protocol, TCP and UDP match.
                          enum:
                          - TCP
                          - UDP
                          - ICMP
                          type: string
                        to:
                          description: The destination to match, as the client addressed it.
                          properties:
                            endPort:
                              description: The last port of a range that starts at port.
                              format: int32
                              type: integer
                            ip:
                              description: An address or a prefix.
                              type: string
                            port:
                              description: A TCP or UDP port.
                              format: int32
                              type: integer
                            service:
                              description: A Service to match in place of ip. The rule follows the Service's cluster IPs.
                              properties:
                                name:
                                  description: The Service's name.
                                  type: string
                                namespace:
                                  description: The Service's namespace. The default is that of the object that has the rule.
                                  type: string
                              type: object
                          type: object
                      type: object
                    type: array
                  endpointHost:
                    description: The host in client configs.
                    type: string
                  endpointPort:
                    description: The port in client configs.
                    format: int32
                    type: integer
                  floatingAddress:
                    description: The addresses that the active gateway holds for clients.
                    type: string
                  flowLog:
                    description: Whether the history has flows and rejections.
                    type: boolean
                  gatewayAddress:
                    description: The gateway's addresses, where they are not the pools' first.
                    type: string
                  listenPort:
                    description: The UDP port that gateways listen on.
                    format: int32
                    type: integer
                  masquerade:
                    description: >-
                      The source of masqueraded flows, and the destinations for which peers keep
                      their own.
                    properties:
                      address:
                        description: |-
                          The source of masqueraded flows: an address on the gateways' link, or one of each family with
                          a comma between. It moves with the active gateway, so those flows outlive a failover.
                        type: string
                      enabled:
                        description: |-
                          Set to false to keep peers' source addresses. The hosts that they reach must route the pool
                          to the gateway.
                        type: boolean
                      exclude:
                        description: Destination prefixes for which peers keep their source addresses.
                        items:
                          type: string
                        type: array
                    type: object
                  mtu:
                    description: The tunnel's MTU, if one was asked for.
                    format: int32
                    type: integer
                  nodeSelector:
                    additionalProperties:
                      type: string
                    description: The labels of the gateways that serve the network.
                    type: object
                    x-kubernetes-map-type: atomic
                  peerDomain:
                    description: The domain of the peers' names, if the gateway answers DNS.
                    type: string
                  peerIsolation:
                    description: Whether peers are kept from reaching each other.
                    type: boolean
                  persistentKeepalive:
                    description: The default keepalive in client configs.
                    format: int32
                    type: integer
                  pools:
                    description: The address pools, at most one for each family.
                    items:
                      type: string
                    type: array
                  publicKey:
                    description: The server's public key.
                    type: string
                  rejectsByDefault:
                    description: Whether a connection that no rule matches is rejected.
                    type: boolean
                  tunnelPort:
                    description: The WebSocket port in client configs, if there is a tunnel.
                    format: int32
                    type: integer
                  userspace:
                    description: Whether the userspace device is forced.
                    type: boolean
                type: object
              address:
                description: The host in client configs.
                type: string
              clusterRoutes:
                description: The prefixes that every node routes to the active gateway.
                items:
                  type: string
                type: array
              conditions:
                description: Ready, Progressing and Degraded; and Stalled and Managed where they apply.
                items:
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause of the status, for people.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that the condition describes.
                      format: int64
                      type: integer
                    reason:
                      description: The cause of the status, as one CamelCase word for programs.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: The type of the condition, such as Ready.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              dns:
                description: The DNS servers in client configs.
                type: string
              gateway:
                description: The node that the Service sends clients to; with ActiveActive, one of them.
                type: string
              implementation:
                description: "The WireGuard implementation on that node: kernel or userspace."
                type: string
              message:
                description: Why the network is in that state.
                type: string
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              policies:
                description: How many WireguardPolicies the network has.
                format: int32
                type: integer
              port:
                description: The port in client configs.
                type: string
              resources:
                description: The objects that wireguard-operator made. wgnode leaves the list as it is.
                items:
                  properties:
                    image:
                      description: The object's image.
                      type: string
                    name:
                      description: The object's name.
                      type: string
                    status:
                      description: The object's state.
                      type: string
                    type:
                      description: The object's kind.
                      type: string
                  type: object
                type: array
              status:
                description: pending, ready or error.
                type: string
              tunnel:
                description: The tunnel program, or disabled.
                type: string
              uniqueIdentifier:
                description: The server's public key.
                type: string
            type: object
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
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: wireguardpeers.vpn.wireguard-operator.io
spec:
  group: vpn.wireguard-operator.io
  names:
    kind: WireguardPeer
    listKind: WireguardPeerList
    plural: wireguardpeers
    singular: wireguardpeer
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.status
      name: Status
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.wireguardRef
      name: Network
      type: string
    - jsonPath: .spec.address
      name: Address
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .spec.owner
      name: Owner
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A client of a VPN network.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: A client of a VPN network.
            properties:
              address:
                description: The peer's IPv4 address. When empty, the lowest free one is written here.
                pattern: ^\s*(?<an_IPv4_address_with_no_prefix_length>([0-9]+[.]){3}[0-9]+)?\s*$
                type: string
              addressV6:
                description: The peer's IPv6 address. When empty, the lowest free one is written here.
                pattern: ^\s*(?<an_IPv6_address_with_no_prefix_length>[0-9a-fA-F]*:[0-9a-fA-F:.]+)?\s*$
                type: string
              allowedIPs:
                description: |-
                  What the client sends through the tunnel. It does not change what the gateway allows. With
                  auto, it is what the peer may reach.
                type: string
              disabled:
                description: Removes the peer from the gateways. It keeps its key and its address.
                type: boolean
              dns:
                description: DNS servers for this peer's config, in place of the network's.
                type: string
              dnsSearchDomain:
                description: The search domain for this peer's config, in place of the network's.
                type: string
              downloadSpeed:
                description: A limit on traffic to the peer.
                properties:
                  config:
                    description: The rate. 0 is no limit.
                    format: int64
                    type: integer
                  unit:
                    description: Megabits (the default) or kilobits a second.
                    enum:
                    - mbps
                    - kbps
                    type: string
                type: object
              egressNetworkPolicies:
                description: |-
                  What the peer may reach. The first matching rule wins. If there is any rule, other traffic
                  is rejected.
                items:
                  properties:
                    action:
                      description: What to do with a packet that matches. The default is to reject it.
                      enum:
                      - ACCEPT
                      - REJECT
                      - Accept
                      - Reject
                      type: string
                    protocol:
                      description: The protocol to match. With a port and no protocol, TCP and UDP match.
                      enum:
                      - TCP
                      - UDP
                      - ICMP
                      type: string
                    to:
                      description: The destination to match, as the client addressed it.
                      properties:
                        endPort:
                          description: The last port of a range that starts at port.
                          format: int32
                          maximum: 65535
                          minimum: 0
                          type: integer
                        ip:
                          description: An address or a prefix.
                          pattern: >-
                            ^\s*(?<an_address_or_a_prefix_and_no_host_name>([0-9.]+|[0-9a-fA-F]*:[0-9a-fA-F:.]*)(/[0-9.]+)?)?\s*$
                          type: string
                        port:
                          description: A TCP or UDP port.
                          format: int32
                          maximum: 65535
                          minimum: 0
                          type: integer
                        service:
                          description: A Service to match in place of ip. The rule follows the Service's cluster IPs.
                          properties:
                            name:
                              description: The Service's name.
                              type: string
                            namespace:
                              description: The Service's namespace. The default is that of the object that has the rule.
                              type: string
                          type: object
                      type: object
                  type: object
                type: array
              endpoint:
                description: >-
                  Where the active gateway dials the peer, as host:port. Without it the peer
                  dials in.
                pattern: ^\s*(?<a_host_and_a_port>([A-Za-z0-9._-]+|\[[0-9a-fA-F:.]+\]):[0-9]+)?\s*$
                type: string
              expiresAt:
                description: >-
                  When the peer is removed from the gateways, in RFC 3339. Each gateway uses its
                  own clock.
                pattern: ^\s*(?<an_RFC_3339_time>[0-9-]{10}[Tt ][0-9:.]+([Zz]|[+-][0-9:]+))?\s*$
                type: string
              owner:
                description: Who has the device, such as an email address. The history records it.
                maxLength: 254
                type: string
              persistentKeepalive:
                description: Seconds between keepalives in this peer's config. 0 turns them off.
                format: int32
                maximum: 65535
                minimum: 0
                type: integer
              privateKeyRef:
                description: >-
                  Where the private key is. When neither key is given, one is made in the Secret
                  <name>-peer.
                properties:
                  secretKeyRef:
                    description: An entry of a Secret in the same namespace.
                    properties:
                      key:
                        description: The entry that holds the key.
                        type: string
                      name:
                        default: ""
                        description: The Secret's name.
                        type: string
                      optional:
                        description: "Has no effect: a peer always waits for its Secret."
                        type: boolean
                    required:
                    - key
                    type: object
                    x-kubernetes-map-type: atomic
                required:
                - secretKeyRef
                type: object
              publicKey:
                description: The peer's public key. Set it alone to keep the private key out of the cluster.
                pattern: ^\s*(?<a_WireGuard_key>[A-Za-z0-9+/]{43}=)?\s*$
                type: string
              routes:
                description: >-
                  IPv4 prefixes of a site behind the peer. Gateways route them into the peer's
                  tunnel.
                items:
                  type: string
                type: array
              routesV6:
                description: IPv6 prefixes behind the peer.
                items:
                  type: string
                type: array
              uploadSpeed:
                description: A limit on traffic from the peer.
                properties:
                  config:
                    description: The rate. 0 is no limit.
                    format: int64
                    type: integer
                  unit:
                    description: Megabits (the default) or kilobits a second.
                    enum:
                    - mbps
                    - kbps
                    type: string
                type: object
              wireguardRef:
                description: The Wireguard to join, in the same namespace.
                minLength: 1
                type: string
            required:
            - wireguardRef
            type: object
          status:
            default:
              observedGeneration: -1
            description: The peer as the controller last saw it.
            properties:
              accepted:
                description: >-
                  The key and the addresses that the peer holds. Gateways program these, not the
                  spec.
                properties:
                  addresses:
                    description: The peer's addresses, at most one for each family.
                    items:
                      type: string
                    type: array
                  allowedIPs:
                    description: "What allowedIPs: auto stands for."
                    type: string
                  assigned:
                    description: The addresses that wgnode chose, rather than the spec.
                    items:
                      type: string
                    type: array
                  keyFromSecret:
                    description: Whether the public key is derived from a Secret, rather than given in the spec.
                    type: boolean
                  keys:
                    description: A digest of the three keys in the peer's config. It changes when one is rotated.
                    type: string
                  listenPort:
                    description: The port of the peer's endpoint, on which a site's config listens.
                    format: int32
                    type: integer
                  preshared:
                    description: Whether the peer has a preshared key.
                    type: boolean
                  publicKey:
                    description: The peer's public key.
                    type: string
                  replacedKeys:
                    description: |-
                      Public keys that the peer once had, and whose private keys are still in its Secrets. Such a
                      key is used again only if spec.publicKey names it.
                    items:
                      type: string
                    type: array
                  routes:
                    description: The prefixes behind the peer.
                    items:
                      type: string
                    type: array
                  suspended:
                    description: |-
                      Whether the spec is invalid. The peer then keeps its key and addresses, but no gateway
                      serves it.
                    type: boolean
                  wireguardRef:
                    description: The network in which the peer holds its key and addresses.
                    type: string
                type: object
              conditions:
                description: Ready; and Stalled, Degraded, ConfigOutdated and ConfigChanged where they apply.
                items:
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause of the status, for people.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that the condition describes.
                      format: int64
                      type: integer
                    reason:
                      description: The cause of the status, as one CamelCase word for programs.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: The type of the condition, such as Ready.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              configChecksums:
                description: >-
                  Checksums of the lines of the config that the client is taken to hold, for
                  ConfigChanged.
                type: string
              configSecret:
                description: The Secret that holds the peer's client config, under the peer's name.
                type: string
              message:
                description: Why the peer is in that state.
                type: string
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              status:
                description: >-
                  pending, ready, disabled, expired or error. A peer is ready once the network's
                  gateway has it.
                type: string
            type: object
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
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: wireguardpolicies.vpn.wireguard-operator.io
spec:
  group: vpn.wireguard-operator.io
  names:
    kind: WireguardPolicy
    listKind: WireguardPolicyList
    plural: wireguardpolicies
    singular: wireguardpolicy
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.status
      name: Status
      type: string
    - jsonPath: .spec.wireguardRef
      name: Network
      type: string
    - jsonPath: .status.selectedPeers
      name: Peers
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: What the peers with certain labels may reach.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What the peers with certain labels may reach.
            properties:
              peerSelector:
                description: >-
                  The peers that the rules are for. An empty selector selects every peer of the
                  network.
                properties:
                  matchExpressions:
                    description: Requirements that a peer's labels must all meet.
                    items:
                      properties:
                        key:
                          description: The label's key.
                          minLength: 1
                          type: string
                        operator:
                          description: How the label is compared with values.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: At least one value for In and NotIn, and none for the other operators.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: Labels that a peer must all have.
                    type: object
                type: object
                x-kubernetes-map-type: atomic
              rules:
                description: |-
                  What those peers may and may not connect to. The order does not matter: a Reject of any policy
                  beats every Accept.
                items:
                  properties:
                    action:
                      description: What to do with a connection that matches.
                      enum:
                      - ACCEPT
                      - REJECT
                      - Accept
                      - Reject
                      type: string
                    protocol:
                      description: The protocol to match. With a port and no protocol, TCP and UDP match.
                      enum:
                      - TCP
                      - UDP
                      - ICMP
                      type: string
                    to:
                      anyOf:
                      - required:
                        - port
                      - not:
                          required:
                          - endPort
                      description: |-
                        The destination to match, as the client addressed it. With none of ip, host, service and
                        peers, every address matches.
                      not:
                        anyOf:
                        - required:
                          - ip
                          - service
                        - required:
                          - ip
                          - peers
                        - required:
                          - service
                          - peers
                        - required:
                          - host
                          - service
                        - required:
                          - host
                          - peers
                      properties:
                        endPort:
                          description: The last port of a range that starts at port.
                          format: int32
                          maximum: 65535
                          minimum: 1
                          type: integer
                        host:
                          description: |-
                            A DNS name, or *.DOMAIN for every name below a domain. Only for Accept. The rule follows the
                            name's addresses, and with ip beside it only those within that prefix.
                          minLength: 1
                          pattern: ^\s*(?<a_DNS_name_or_a_wildcard>([*][.])?[A-Za-z0-9_][A-Za-z0-9._-]*)?\s*$
                          type: string
                        ip:
                          description: An address or a prefix.
                          minLength: 1
                          pattern: >-
                            ^\s*(?<an_address_or_a_prefix_and_no_host_name>([0-9.]+|[0-9a-fA-F]*:[0-9a-fA-F:.]*)(/[0-9.]+)?)?\s*$
                          type: string
                        peers:
                          description: Peers of the same network, by label. The rule follows their addresses.
                          properties:
                            matchExpressions:
                              description: Requirements that a peer's labels must all meet.
                              items:
                                properties:
                                  key:
                                    description: The label's key.
                                    minLength: 1
                                    type: string
                                  operator:
                                    description: How the label is compared with values.
                                    enum:
                                    - In
                                    - NotIn
                                    - Exists
                                    - DoesNotExist
                                    type: string
                                  values:
                                    description: At least one value for In and NotIn, and none for the other operators.
                                    items:
                                      type: string
                                    type: array
                                required:
                                - key
                                - operator
                                type: object
                              type: array
                            matchLabels:
                              additionalProperties:
                                type: string
                              description: Labels that a peer must all have.
                              type: object
                          type: object
                          x-kubernetes-map-type: atomic
                        port:
                          description: A TCP or UDP port.
                          format: int32
                          maximum: 65535
                          minimum: 1
                          type: integer
                        service:
                          description: A Service. The rule follows its cluster IPs.
                          properties:
                            name:
                              description: The Service's name.
                              type: string
                            namespace:
                              description: The Service's namespace. The default is that of the object that has the rule.
                              type: string
                          required:
                          - name
                          type: object
                      type: object
                  required:
                  - action
                  type: object
                maxItems: 1000
                type: array
              wireguardRef:
                description: The Wireguard whose peers are selected, in the same namespace.
                minLength: 1
                type: string
            required:
            - wireguardRef
            type: object
          status:
            default:
              observedGeneration: -1
            description: The policy as the controller last saw it.
            properties:
              accepted:
                description: The last valid spec. It stays in force while the spec is invalid.
                properties:
                  generation:
                    description: The generation that had this spec.
                    format: int64
                    type: integer
                  spec:
                    description: The spec.
                    properties:
                      peerSelector:
                        description: >-
                          The peers that the rules are for. An empty selector selects every peer of the
                          network.
                        properties:
                          matchExpressions:
                            description: Requirements that a peer's labels must all meet.
                            items:
                              properties:
                                key:
                                  description: The label's key.
                                  minLength: 1
                                  type: string
                                operator:
                                  description: How the label is compared with values.
                                  enum:
                                  - In
                                  - NotIn
                                  - Exists
                                  - DoesNotExist
                                  type: string
                                values:
                                  description: At least one value for In and NotIn, and none for the other operators.
                                  items:
                                    type: string
                                  type: array
                              required:
                              - key
                              - operator
                              type: object
                            type: array
                          matchLabels:
                            additionalProperties:
                              type: string
                            description: Labels that a peer must all have.
                            type: object
                        type: object
                        x-kubernetes-map-type: atomic
                      rules:
                        description: |-
                          What those peers may and may not connect to. The order does not matter: a Reject of any policy
                          beats every Accept.
                        items:
                          properties:
                            action:
                              description: What to do with a connection that matches.
                              enum:
                              - ACCEPT
                              - REJECT
                              - Accept
                              - Reject
                              type: string
                            protocol:
                              description: The protocol to match. With a port and no protocol, TCP and UDP match.
                              enum:
                              - TCP
                              - UDP
                              - ICMP
                              type: string
                            to:
                              description: |-
                                The destination to match, as the client addressed it. With none of ip, host, service and
                                peers, every address matches.
                              not:
                                anyOf:
                                - required:
                                  - ip
                                  - service
                                - required:
                                  - ip
                                  - peers
                                - required:
                                  - service
                                  - peers
                                - required:
                                  - host
                                  - service
                                - required:
                                  - host
                                  - peers
                              properties:
                                endPort:
                                  description: The last port of a range that starts at port.
                                  format: int32
                                  maximum: 65535
                                  minimum: 1
                                  type: integer
                                host:
                                  description: |-
                                    A DNS name, or *.DOMAIN for every name below a domain. Only for Accept. The rule follows the
                                    name's addresses, and with ip beside it only those within that prefix.
                                  type: string
                                ip:
                                  description: An address or a prefix.
                                  type: string
                                peers:
                                  description: Peers of the same network, by label. The rule follows their addresses.
                                  properties:
                                    matchExpressions:
                                      description: Requirements that a peer's labels must all meet.
                                      items:
                                        properties:
                                          key:
                                            description: The label's key.
                                            minLength: 1
                                            type: string
                                          operator:
                                            description: How the label is compared with values.
                                            enum:
                                            - In
                                            - NotIn
                                            - Exists
                                            - DoesNotExist
                                            type: string
                                          values:
                                            description: At least one value for In and NotIn, and none for the other operators.
                                            items:
                                              type: string
                                            type: array
                                        required:
                                        - key
                                        - operator
                                        type: object
                                      type: array
                                    matchLabels:
                                      additionalProperties:
                                        type: string
                                      description: Labels that a peer must all have.
                                      type: object
                                  type: object
                                  x-kubernetes-map-type: atomic
                                port:
                                  description: A TCP or UDP port.
                                  format: int32
                                  maximum: 65535
                                  minimum: 1
                                  type: integer
                                service:
                                  description: A Service. The rule follows its cluster IPs.
                                  properties:
                                    name:
                                      description: The Service's name.
                                      type: string
                                    namespace:
                                      description: The Service's namespace. The default is that of the object that has the rule.
                                      type: string
                                  required:
                                  - name
                                  type: object
                              type: object
                          required:
                          - action
                          type: object
                        maxItems: 1000
                        type: array
                      wireguardRef:
                        description: The Wireguard whose peers are selected, in the same namespace.
                        minLength: 1
                        type: string
                    required:
                    - wireguardRef
                    type: object
                type: object
              conditions:
                description: Ready; and Stalled where it applies.
                items:
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause of the status, for people.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that the condition describes.
                      format: int64
                      type: integer
                    reason:
                      description: The cause of the status, as one CamelCase word for programs.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: The type of the condition, such as Ready.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              message:
                description: Why the policy is in that state, and what is likely to be a mistake.
                type: string
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              selectedPeers:
                description: How many peers the policy selects.
                format: int32
                type: integer
              status:
                description: >-
                  pending, ready or error. A policy is ready once every gateway in use enforces
                  it.
                type: string
              unmatchedRules:
                description: The rules that match nothing.
                items:
                  properties:
                    index:
                      description: The rule's index in spec.rules, from 0.
                      format: int32
                      type: integer
                    message:
                      description: Why it matches nothing.
                      type: string
                  type: object
                type: array
            type: object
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
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: wireguardblocks.vpn.wireguard-operator.io
spec:
  group: vpn.wireguard-operator.io
  names:
    kind: WireguardBlock
    listKind: WireguardBlockList
    plural: wireguardblocks
    singular: wireguardblock
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.owner
      name: Owner
      type: string
    - jsonPath: .spec.blockedBy
      name: By
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A person whom the portal and wgnode peer refuse, until this object is deleted.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: A person whom the portal and wgnode peer refuse, until this object is deleted.
            properties:
              accounts:
                description: The person's accounts, which stay blocked under another email address.
                items:
                  description: An account at an OpenID Connect provider.
                  properties:
                    issuer:
                      description: The provider's issuer URL.
                      type: string
                    subject:
                      description: The provider's identifier of the person.
                      type: string
                  required:
                  - issuer
                  - subject
                  type: object
                type: array
              blockedBy:
                description: Who has blocked the person.
                type: string
              owner:
                description: The person's email address, in any letter case.
                maxLength: 254
                minLength: 1
                type: string
            required:
            - owner
            type: object
        type: object
    served: true
    storage: true
