# Peers find each other as NAME.vpn.internal, and may reach hosts by name. See docs/names.md.
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: Wireguard
metadata:
  name: vpn
spec:
  externalAddress: vpn.example.com
  peerDomain: vpn.internal
  defaultAction: Reject
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: WireguardPeer
metadata:
  name: laptop
spec:
  wireguardRef: vpn
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: WireguardPeer
metadata:
  name: printer
spec:
  wireguardRef: vpn
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: WireguardPolicy
metadata:
  name: by-name
spec:
  wireguardRef: vpn
  rules:
    - {action: Accept, protocol: TCP, to: {host: printer.vpn.internal, port: 631}}
    - {action: Accept, protocol: TCP, to: {host: git.example.com, port: 22}}
    # Whoever controls these names can lead them only to addresses within the prefix.
    - {action: Accept, protocol: TCP, to: {host: "*.apps.example.com", ip: 10.20.0.0/16, port: 443}}
