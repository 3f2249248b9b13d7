{{- if .Values.portal.enabled }}
{{- $portal := .Values.portal }}
{{- if eq $portal.namespace .Release.Namespace }}
{{- fail "portal.namespace: gateways can read the Secrets of wgnode's own namespace; use another" }}
{{- end }}
{{- $host := (urlParse (required "portal.config.url is required" $portal.config.url)).hostname }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: wgnode-portal
  namespace: {{ $portal.namespace }}
  labels: {{ include "wgnode.labels" "portal" }}
data:
  config.yaml: {{ toYaml $portal.config | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: wgnode-portal
  namespace: {{ $portal.namespace }}
  labels: {{ include "wgnode.labels" "portal" }}
spec:
  replicas: {{ int $portal.replicas }}
  selector:
    matchLabels: {{ include "wgnode.labels" "portal" }}
  template:
    metadata:
      labels: {{ include "wgnode.labels" "portal" }}
      # The portal reads its settings once, so a change must replace its pods.
      annotations: {checksum/config: {{ toYaml $portal.config | sha256sum | quote }}}
    spec:
      serviceAccountName: wgnode-portal
      {{- include "wgnode.pullSecrets" . }}
      nodeSelector: {{ toJson $portal.nodeSelector }}
      tolerations: {{ toJson $portal.tolerations }}
      securityContext:
        runAsNonRoot: true
        {{- if not .Values.openshift }}
        runAsUser: 65532
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: portal
          image: {{ include "wgnode.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - portal
            - --namespace={{ .Release.Namespace }}
            - --listen=$(POD_IP):8080
            - --metrics-address=$(POD_IP):9586
            - --log-format={{ .Values.logFormat }}
            - --config=/etc/portal/config.yaml
            - --client-secret-file=/etc/portal/clientSecret
            - --cookie-key-file=/etc/portal/cookieKey
            {{- if $portal.liveData }}
            - --agent-token-file=/etc/portal/agentToken
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 9586}
          {{- include "wgnode.probes" . | nindent 10 }}
          resources: {{ toJson $portal.resources }}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: settings, mountPath: /etc/portal, readOnly: true}
      volumes:
        - name: settings
          projected:
            sources:
              - configMap: {name: wgnode-portal}
              - secret: {name: {{ quote $portal.secretName }}}
              - serviceAccountToken: {audience: wgnode-agent, expirationSeconds: 600, path: agentToken}
---
apiVersion: v1
kind: Service
metadata:
  name: wgnode-portal
  namespace: {{ $portal.namespace }}
  labels: {{ include "wgnode.labels" "portal" }}
spec:
  selector: {{ include "wgnode.labels" "portal" }}
  ports:
    - {name: http, port: 80, targetPort: http}
{{- if $portal.ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: wgnode-portal
  namespace: {{ $portal.namespace }}
  labels: {{ include "wgnode.labels" "portal" }}
  annotations: {{ toJson $portal.ingress.annotations }}
spec:
  {{- with $portal.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - {hosts: [{{ quote $host }}], secretName: {{ quote $portal.ingress.tlsSecretName }}}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: wgnode-portal, port: {name: http}}}}
{{- end }}
{{- with $portal.httpRoute.parentRefs }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: wgnode-portal
  namespace: {{ $portal.namespace }}
  labels: {{ include "wgnode.labels" "portal" }}
spec:
  parentRefs: {{ toJson . }}
  hostnames: [{{ quote $host }}]
  rules:
    - backendRefs: [{name: wgnode-portal, port: 80}]
{{- end }}
{{- end }}
