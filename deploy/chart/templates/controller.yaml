apiVersion: apps/v1
kind: Deployment
metadata:
  name: wgnode-controller
  namespace: {{ .Release.Namespace }}
  labels: {{ include "wgnode.labels" "controller" }}
spec:
  replicas: {{ int .Values.controller.replicas }}
  selector:
    matchLabels: {{ include "wgnode.labels" "controller" }}
  template:
    metadata:
      labels: {{ include "wgnode.labels" "controller" }}
    spec:
      serviceAccountName: wgnode-controller
      {{- include "wgnode.pullSecrets" . }}
      priorityClassName: {{ quote .Values.controller.priorityClassName }}
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      # Prefer other nodes: a leader that dies together with a gateway delays the failover.
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 50
              preference:
                matchExpressions: [{key: vpn.wireguard-operator.io/gateway, operator: DoesNotExist}]
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{ include "wgnode.labels" "controller" }}
      containers:
        - name: controller
          image: {{ include "wgnode.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - controller
            - --metrics-address=$(POD_IP):9586
            {{- if .Values.tunnels }}
            - --image=$(IMAGE)
            {{- end }}
            {{- if .Values.openshift }}
            - --cluster-assigns-users
            {{- end }}
            {{- include "wgnode.args" . | nindent 12 }}
          env:
            - {name: IMAGE, value: {{ include "wgnode.image" . | quote }}}
            {{- include "wgnode.env" . | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 9586}
          {{- include "wgnode.probes" . | nindent 10 }}
          resources: {{ toJson .Values.controller.resources }}
          securityContext:
            runAsNonRoot: true
            {{- if not .Values.openshift }}
            runAsUser: 65532
            runAsGroup: 65532
            {{- end }}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
