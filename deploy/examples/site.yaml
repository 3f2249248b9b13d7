# An office that the gateway dials, and that pods on every node reach. docs/sites.md has the steps.
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: Wireguard
metadata:
  name: vpn
spec:
  externalAddress: vpn.example.com
  # The chart's clusterRouteRanges must cover the pool and the office's routes.
  clusterRoutes: true
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: WireguardPeer
metadata:
  name: office
spec:
  wireguardRef: vpn
  routes: [192.168.10.0/24]
  # Leave this out if the office has no public port. Its router then dials in.
  endpoint: office.example.com:51820
