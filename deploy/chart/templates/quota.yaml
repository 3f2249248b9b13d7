{{- if .Values.priorityQuota }}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: wgnode-critical-pods
  namespace: {{ .Release.Namespace }}
  labels: {{ include "wgnode.labels" "agent" }}
spec:
  hard: {pods: "10k"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
