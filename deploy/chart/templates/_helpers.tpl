{{/* A cluster has one wgnode, so names do not depend on the release's. */}}
{{- define "wgnode.labels" -}}
{app.kubernetes.io/name: wgnode, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{- define "wgnode.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag }}
{{- end }}

{{- define "wgnode.pullSecrets" -}}
{{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
{{- end }}
{{- end }}

{{/* The arguments that both roles take. */}}
{{- define "wgnode.args" -}}
- --log-format={{ .Values.logFormat }}
{{- with .Values.floatingRanges }}
- {{ printf "--floating-ranges=%s" (join "," .) | quote }}
{{- end }}
{{- with .Values.clusterRouteRanges }}
- {{ printf "--cluster-route-ranges=%s" (join "," .) | quote }}
{{- end }}
{{- with .Values.sharedCluster.allowedNamespaces }}
- --allowed-namespaces={{ join "," . }}
{{- end }}
{{- with .Values.sharedCluster.allowedPools }}
- {{ printf "--allowed-pools=%s" (join "," .) | quote }}
{{- end }}
{{- with .Values.sharedCluster.allowedRoutes }}
- {{ printf "--allowed-routes=%s" (join "," .) | quote }}
{{- end }}
{{- end }}

{{- define "wgnode.env" -}}
- {name: WGNODE_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
- {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
{{- end }}

{{- define "wgnode.probes" -}}
startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 2, failureThreshold: 150}
livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 10, failureThreshold: 6}
readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 5, timeoutSeconds: 5}
{{- end }}
