# No image is published. docs/install.md says how to build one and get it into a cluster.
image:
  repository: wgnode
  tag: dev
  pullPolicy: IfNotPresent
  pullSecrets: []

# Installs the CRDs. They stay when the release is uninstalled.
installCRDs: true
# While wgnode is installed, an admission policy denies every request to delete the CRDs.
protectCRDs: true
# Renders the release's namespace too, for tools that apply the output of `helm template`.
createNamespace: false
# Lets the cluster assign the controller's and the tunnels' user, and gives the agent the SCC privileged.
openshift: false
# GKE admits pods of the system priority classes only in a namespace that has a quota for them.
priorityQuota: true
# text or json
logFormat: text
# The prefixes in which networks may have a floatingAddress or a masquerade.address.
floatingRanges: []
# The prefixes that networks with clusterRoutes may have routed from every node. With any, a route agent
# runs on each node that is no gateway.
clusterRouteRanges: []
# The UDP port on which the nodes carry those packets.
clusterRoutePort: 9588

agent:
  # Turns IPv6 forwarding on. Networks with peerCIDRv6 need it.
  ipv6: false
  # The size of the NAT's table, and the most flows that one peer may have.
  maxFlows: 131072
  flowsPerPeer: 16384
  # The most packets a second that one peer may send to the DNS server of a peerDomain.
  dnsQueriesPerPeer: 1000
  # The most that the history takes in /var/lib/wgnode, in MiB. With 0 it is only printed.
  historyMiB: 256
  # When two networks on a node have the same pool, one is mapped to an alias from this range.
  aliasRange: 250.0.0.0/7
  # The node's port for metrics and probes.
  metricsPort: 9586
  # The UDP and TCP port on which gateways talk to each other. 0 leaves failover to the controller.
  failoverPort: 9587
  # How long a gateway must be silent before a standby takes over, from 100ms to 5s.
  failoverAfter: 400ms
  priorityClassName: system-node-critical
  # The gateway label alone decides where agents run, so a gateway may be tainted to keep other pods
  # off.
  tolerations:
    - operator: Exists
  resources:
    requests: {cpu: 50m, memory: 128Mi}

routeAgent:
  # The node's port for its probes.
  metricsPort: 9589
  priorityClassName: system-node-critical
  tolerations:
    - operator: Exists
  resources:
    requests: {cpu: 10m, memory: 32Mi}

controller:
  replicas: 2
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}

# The web page on which people sign in and enrol their devices. docs/portal.md says how to set it up.
portal:
  enabled: false
  # You make this namespace, and in it a Secret with the entries clientSecret and cookieKey.
  namespace: wgnode-portal
  secretName: wgnode-portal
  # The provider, and which groups may use which network.
  config: {}
  # Has the agents tell the portal of sessions, traffic and history, on this port of their nodes.
  liveData: true
  agentPort: 9590
  ingress:
    enabled: false
    className: ""
    tlsSecretName: wgnode-portal-tls
    annotations: {}
  httpRoute:
    # With any, the chart makes an HTTPRoute.
    parentRefs: []
  replicas: 2
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 10m, memory: 64Mi}

# Lets networks have a WebSocket tunnel. For that the controller may write Deployments.
tunnels: true

# For a cluster whose tenants do not trust each other. An empty list allows everything.
sharedCluster:
  # Keeps peers from reaching any node's own addresses.
  closeNodes: false
  closedRanges: []
  allowedNamespaces: []
  allowedPools: []
  allowedRoutes: []

monitoring:
  # podMonitor and alerts need the Prometheus operator.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  labels: {}
