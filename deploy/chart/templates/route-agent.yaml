{{- if .Values.clusterRouteRanges }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: wgnode-route-agent
  namespace: {{ .Release.Namespace }}
  labels: {{ include "wgnode.labels" "route-agent" }}
spec:
  selector:
    matchLabels: {{ include "wgnode.labels" "route-agent" }}
  template:
    metadata:
      labels: {{ include "wgnode.labels" "route-agent" }}
    spec:
      serviceAccountName: wgnode-route-agent
      {{- include "wgnode.pullSecrets" . }}
      hostNetwork: true
      priorityClassName: {{ quote .Values.routeAgent.priorityClassName }}
      nodeSelector: {kubernetes.io/os: linux}
      # On a gateway the agent keeps the routes.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: vpn.wireguard-operator.io/gateway, operator: NotIn, values: ["true"]}
      tolerations: {{ toJson .Values.routeAgent.tolerations }}
      containers:
        - name: route-agent
          image: {{ include "wgnode.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - routes
            - --daemon-set=wgnode-route-agent
            - --metrics-address=$(POD_IP):{{ int .Values.routeAgent.metricsPort }}
            - --log-format={{ .Values.logFormat }}
            - {{ printf "--cluster-route-ranges=%s" (join "," .Values.clusterRouteRanges) | quote }}
            - --cluster-route-port={{ int .Values.clusterRoutePort }}
          env:
            - {name: WGNODE_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- include "wgnode.env" . | nindent 12 }}
          ports:
            - {name: metrics, containerPort: {{ int .Values.routeAgent.metricsPort }}}
          {{- include "wgnode.probes" . | nindent 10 }}
          resources: {{ toJson .Values.routeAgent.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # SELinux denies an ordinary container the loading of eBPF programs.
            seLinuxOptions: {type: spc_t}
            capabilities: {drop: [ALL], add: [NET_ADMIN, BPF, PERFMON]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wgnode-route-agent
  namespace: {{ .Release.Namespace }}
  labels: {{ include "wgnode.labels" "route-agent" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wgnode-route-agent
  labels: {{ include "wgnode.labels" "route-agent" }}
rules:
  - apiGroups: [vpn.wireguard-operator.io]
    resources: [wireguards]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: wgnode-route-agent
  labels: {{ include "wgnode.labels" "route-agent" }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: wgnode-route-agent}
subjects:
  - {kind: ServiceAccount, name: wgnode-route-agent, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: wgnode-route-agent
  namespace: {{ .Release.Namespace }}
  labels: {{ include "wgnode.labels" "route-agent" }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch]
  # To tell an upgrade from an uninstall.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [wgnode-route-agent]
    verbs: [list, watch]
  {{- if .Values.openshift }}
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: wgnode-route-agent
  namespace: {{ .Release.Namespace }}
  labels: {{ include "wgnode.labels" "route-agent" }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: wgnode-route-agent}
subjects:
  - {kind: ServiceAccount, name: wgnode-route-agent, namespace: {{ .Release.Namespace }}}
{{- end }}
