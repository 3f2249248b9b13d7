apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: wgnode-agent
  namespace: wgnode-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: wgnode, app.kubernetes.io/component: agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: wgnode, app.kubernetes.io/component: agent}
    spec:
      serviceAccountName: wgnode-agent
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector: {vpn.wireguard-operator.io/gateway: "true"}
      # The label alone decides, so a node may be tainted to keep other pods off it.
      tolerations:
        - operator: Exists
      initContainers:
        # Only a privileged container can mount on the host and write its sysctls.
        # For networks with an IPv6 pool, add --ipv6.
        - name: prepare
          image: wgnode:dev
          args: [prepare, --bpf-dir=/sys/fs/bpf/wgnode]
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: bpf, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
      containers:
        - name: agent
          image: wgnode:dev
          args: [agent, --daemon-set=wgnode-agent, --bpf-dir=/host/bpf/wgnode]
          env:
            - {name: WGNODE_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: WGNODE_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, BPF, PERFMON]
          volumeMounts:
            # containerd's AppArmor profile denies writes under /sys/fs/bpf.
            - {name: bpf, mountPath: /host/bpf, mountPropagation: HostToContainer}
            - {name: tun, mountPath: /dev/net/tun}
      volumes:
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: tun, hostPath: {path: /dev/net/tun, type: CharDevice}}
