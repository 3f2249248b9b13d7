# No image is published. docs/install.md says how to build one and get it into a cluster.
image:
  repository: wgnode
  tag: dev
  pullPolicy: IfNotPresent
  pullSecrets: []

# The definitions stay when the release is uninstalled.
installCRDs: true
# While wgnode is installed, the API server refuses to delete them, for whatever tool asks.
protectCRDs: true
# Renders the release's namespace too, for tools that apply the output of `helm template`.
createNamespace: false
# text or json
logFormat: text

agent:
  # Turns IPv6 forwarding on. Networks with peerCIDRv6 need it.
  ipv6: false
  # The size of the NAT's table, and the most flows that one peer may have.
  maxFlows: 131072
  flowsPerPeer: 16384
  # Where a network whose pool another has on the node gets its alias from.
  aliasRange: 250.0.0.0/7
  # The node's port for metrics and probes.
  metricsPort: 9586
  priorityClassName: system-node-critical
  # The label alone decides, so a node may be tainted to keep other pods off it.
  tolerations:
    - operator: Exists
  resources:
    requests: {cpu: 50m, memory: 128Mi}

controller:
  replicas: 2
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}

# Lets networks have a WebSocket tunnel. For that the controller may write Deployments.
tunnels: true

# For a cluster whose tenants do not trust each other. An empty list allows everything.
sharedCluster:
  # Closes every node's own addresses to peers.
  closeNodes: false
  closedRanges: []
  allowedNamespaces: []
  allowedPools: []
  allowedRoutes: []

monitoring:
  # These two need the Prometheus operator.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  labels: {}
