apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: wgnode-agent
  namespace: {{ .Release.Namespace }}
  labels: {{ include "wgnode.labels" "agent" }}
spec:
  selector:
    matchLabels: {{ include "wgnode.labels" "agent" }}
  template:
    metadata:
      labels: {{ include "wgnode.labels" "agent" }}
      annotations: {kubectl.kubernetes.io/default-container: agent}
    spec:
      serviceAccountName: wgnode-agent
      {{- include "wgnode.pullSecrets" . }}
      hostNetwork: true
      priorityClassName: {{ quote .Values.agent.priorityClassName }}
      nodeSelector: {vpn.wireguard-operator.io/gateway: "true"}
      tolerations: {{ toJson .Values.agent.tolerations }}
      # Gives the agent time to move its clients to another gateway when its node loses the label.
      terminationGracePeriodSeconds: 45
      initContainers:
        # Only a privileged container can mount on the host and write its sysctls.
        - name: prepare
          image: {{ include "wgnode.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [prepare, --bpf-dir=/sys/fs/bpf/wgnode{{ if .Values.agent.ipv6 }}, --ipv6{{ end }}]
          resources: {{ toJson .Values.agent.resources }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: bpf, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
      containers:
        - name: agent
          image: {{ include "wgnode.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - agent
            - --daemon-set=wgnode-agent
            - --bpf-dir=/host/bpf/wgnode
            - --metrics-address=$(POD_IP):{{ int .Values.agent.metricsPort }}
            - --max-flows={{ int .Values.agent.maxFlows }}
            - --flows-per-peer={{ int .Values.agent.flowsPerPeer }}
            - --dns-queries-per-peer={{ int .Values.agent.dnsQueriesPerPeer }}
            - --history-mib={{ int .Values.agent.historyMiB }}
            - --alias-range={{ .Values.agent.aliasRange }}
            - --failover-after={{ .Values.agent.failoverAfter }}
            - --failover-port={{ int .Values.agent.failoverPort }}
            - --cluster-route-port={{ int .Values.clusterRoutePort }}
            {{- if and .Values.portal.enabled .Values.portal.liveData }}
            - --portal-address=$(POD_IP):{{ int .Values.portal.agentPort }}
            - --portal-account={{ .Values.portal.namespace }}:wgnode-portal
            {{- end }}
            {{- if .Values.sharedCluster.closeNodes }}
            - --close-nodes
            {{- end }}
            {{- with .Values.sharedCluster.closedRanges }}
            - {{ printf "--closed-ranges=%s" (join "," .) | quote }}
            {{- end }}
            {{- include "wgnode.args" . | nindent 12 }}
          env:
            - {name: WGNODE_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: WGNODE_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- include "wgnode.env" . | nindent 12 }}
          ports:
            - {name: metrics, containerPort: {{ int .Values.agent.metricsPort }}}
          {{- include "wgnode.probes" . | nindent 10 }}
          resources: {{ toJson .Values.agent.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # SELinux denies an ordinary container the BPF file system. Other nodes ignore this.
            seLinuxOptions: {type: spc_t}
            capabilities:
              drop: [ALL]
              # NET_RAW is only for a failover: to announce floating addresses, and to wake clients.
              # NET_BIND_SERVICE is only for ports below 1024, such as a peerDomain's 53.
              add: [NET_ADMIN, BPF, PERFMON, NET_RAW, NET_BIND_SERVICE]
          volumeMounts:
            # containerd's AppArmor profile denies writes under /sys/fs/bpf.
            - {name: bpf, mountPath: /host/bpf, mountPropagation: HostToContainer}
            - {name: tun, mountPath: /dev/net/tun}
            # Holds the last good policy, the history, and the control socket, by which commands work on the node.
            - {name: state, mountPath: /var/lib/wgnode}
      volumes:
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: tun, hostPath: {path: /dev/net/tun, type: CharDevice}}
        - {name: state, hostPath: {path: /var/lib/wgnode, type: DirectoryOrCreate}}
