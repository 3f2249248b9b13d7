apiVersion: v1
kind: ServiceAccount
metadata:
  name: wgnode-agent
  namespace: {{ .Release.Namespace }}
  labels: {{ include "wgnode.labels" "agent" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wgnode-agent
  labels: {{ include "wgnode.labels" "agent" }}
rules:
  - apiGroups: [vpn.wireguard-operator.io]
    resources: [wireguards, wireguardpeers, wireguardpolicies]
    verbs: [list, watch]
  # To tell a policy that was deleted from one that goes with its CRD, and must stay in force.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [wireguardpolicies.vpn.wireguard-operator.io]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  # To resolve egress rules that name a Service.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  # For `trace` and `doctor`, to see whether a Service has an endpoint.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
  # To keep pools and routes from overlapping the cluster's own addresses.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
  {{- if and .Values.portal.enabled .Values.portal.liveData }}
  # To check that a question comes from the portal.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: wgnode-agent
  labels: {{ include "wgnode.labels" "agent" }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: wgnode-agent}
subjects:
  - {kind: ServiceAccount, name: wgnode-agent, namespace: {{ .Release.Namespace }}}
---
# The agent reads Secrets in this namespace only, so put no peers here.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: wgnode-agent
  namespace: {{ .Release.Namespace }}
  labels: {{ include "wgnode.labels" "agent" }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, watch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, patch, delete]
  # The agent reads its Pod and DaemonSet on shutdown, to tell an upgrade from an uninstall.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [wgnode-agent]
    verbs: [get, list, watch]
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
  name: wgnode-agent
  namespace: {{ .Release.Namespace }}
  labels: {{ include "wgnode.labels" "agent" }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: wgnode-agent}
subjects:
  - {kind: ServiceAccount, name: wgnode-agent, namespace: {{ .Release.Namespace }}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wgnode-controller
  namespace: {{ .Release.Namespace }}
  labels: {{ include "wgnode.labels" "controller" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wgnode-controller
  labels: {{ include "wgnode.labels" "controller" }}
rules:
  - apiGroups: [vpn.wireguard-operator.io]
    resources: [wireguards, wireguardpolicies]
    verbs: [list, watch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [wireguardpolicies.vpn.wireguard-operator.io]
    verbs: [get]
  - apiGroups: [vpn.wireguard-operator.io]
    resources: [wireguardpeers]
    verbs: [list, watch, patch]
  - apiGroups: [vpn.wireguard-operator.io]
    resources: [wireguards/status, wireguardpeers/status, wireguardpolicies/status]
    verbs: [patch]
  # No delete: outside its own namespace, not even a bug in the controller can remove a key.
  - apiGroups: [""]
    resources: [secrets, services]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  # To see wireguard-operator's pods, and to take their Services over.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [endpoints]
    verbs: [delete]
  {{- if .Values.tunnels }}
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [delete]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: wgnode-controller
  labels: {{ include "wgnode.labels" "controller" }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: wgnode-controller}
subjects:
  - {kind: ServiceAccount, name: wgnode-controller, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: wgnode-controller
  namespace: {{ .Release.Namespace }}
  labels: {{ include "wgnode.labels" "controller" }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: wgnode-controller
  namespace: {{ .Release.Namespace }}
  labels: {{ include "wgnode.labels" "controller" }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: wgnode-controller}
subjects:
  - {kind: ServiceAccount, name: wgnode-controller, namespace: {{ .Release.Namespace }}}
