{{- if .Values.portal.enabled }}
{{- $account := dict "kind" "ServiceAccount" "name" "wgnode-portal" "namespace" .Values.portal.namespace | toJson }}
{{- $namespaces := list }}
{{- range .Values.portal.config.networks }}
{{- $namespaces = append $namespaces .namespace }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wgnode-portal
  namespace: {{ .Values.portal.namespace }}
  labels: {{ include "wgnode.labels" "portal" }}
---
# No Secrets and no pods/exec: either would expose every key.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wgnode-portal
  labels: {{ include "wgnode.labels" "portal" }}
rules:
  - apiGroups: [vpn.wireguard-operator.io]
    resources: [wireguards, wireguardpeers, wireguardblocks]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: wgnode-portal
  labels: {{ include "wgnode.labels" "portal" }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: wgnode-portal}
subjects: [{{ $account }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: wgnode-portal
  namespace: {{ .Release.Namespace }}
  labels: {{ include "wgnode.labels" "portal" }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch]
{{- range uniq $namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: wgnode-portal
  namespace: {{ . }}
  labels: {{ include "wgnode.labels" "portal" }}
rules:
  - apiGroups: [vpn.wireguard-operator.io]
    resources: [wireguardpeers]
    verbs: [create, patch, delete]
  - apiGroups: [vpn.wireguard-operator.io]
    resources: [wireguardblocks]
    verbs: [create, delete]
{{- end }}
{{- range append (uniq $namespaces) .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: wgnode-portal
  namespace: {{ . }}
  labels: {{ include "wgnode.labels" "portal" }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: wgnode-portal}
subjects: [{{ $account }}]
{{- end }}
{{- end }}
