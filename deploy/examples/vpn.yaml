# One network and one client. The same file works with kubectl and with `wgnode up`.
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: Wireguard
metadata:
  name: vpn
spec:
  serviceType: NodePort
  # The host that clients connect to. The default is a node's address, or this machine's.
  # externalAddress: vpn.example.com
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: WireguardPeer
metadata:
  name: laptop
spec:
  wireguardRef: vpn
