# Three teams on a network that is closed by default. A new colleague needs only a peer with a label.
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: Wireguard
metadata: {name: office}
spec:
  externalAddress: vpn.example.com
  defaultAction: Reject
  allowedIPs: auto
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: WireguardPolicy
metadata: {name: everyone}
spec:
  wireguardRef: office
  peerSelector: {}
  rules:
    - {action: Accept, protocol: TCP, to: {service: {name: grafana}, port: 443}}
    - {action: Accept, protocol: TCP, to: {peers: {matchLabels: {role: printer}}, port: 631}}
    - {action: Reject, to: {ip: 10.20.9.0/24}} # payroll: no Accept can open it
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: WireguardPolicy
metadata: {name: web}
spec:
  wireguardRef: office
  peerSelector: {matchLabels: {team: web}}
  rules:
    - {action: Accept, protocol: TCP, to: {ip: 10.20.1.0/24, port: 22}}
    - {action: Accept, protocol: TCP, to: {ip: 10.20.1.0/24, port: 443}}
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: WireguardPolicy
metadata: {name: data}
spec:
  wireguardRef: office
  peerSelector: {matchLabels: {team: data}}
  rules:
    - {action: Accept, protocol: TCP, to: {service: {name: postgres}, port: 5432}}
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: WireguardPolicy
metadata: {name: operations}
spec:
  wireguardRef: office
  peerSelector: {matchLabels: {team: operations}}
  rules:
    - {action: Accept, to: {ip: 10.20.0.0/16}}
    - {action: Accept, protocol: TCP, to: {service: {name: postgres}, port: 5432}}
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: WireguardPeer
metadata: {name: wim-laptop, labels: {team: web}}
spec:
  wireguardRef: office
  owner: wim@example.com
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: WireguardPeer
metadata: {name: dana-laptop, labels: {team: data}}
spec:
  wireguardRef: office
  owner: dana@example.com
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: WireguardPeer
metadata: {name: olli-laptop, labels: {team: operations}}
spec:
  wireguardRef: office
  owner: olli@example.com
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: WireguardPeer
metadata: {name: printer, labels: {role: printer}}
spec:
  wireguardRef: office
