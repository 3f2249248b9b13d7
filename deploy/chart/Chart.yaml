apiVersion: v2
name: wgnode
description: Makes Kubernetes nodes WireGuard VPN gateways
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
