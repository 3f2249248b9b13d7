apiVersion: v1
kind: Namespace
metadata:
  name: wgnode-system
  labels:
    # The agent uses the host's network and its BPF file system.
    pod-security.kubernetes.io/enforce: privileged
