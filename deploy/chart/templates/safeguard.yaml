{{- if .Values.protectCRDs }}
# Deleting a CRD deletes every peer and its key. This policy and its binding come last in the
# manifest, so that `kubectl delete` of the whole file is denied for the CRDs and removes the rest.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: wgnode-keep-definitions
  labels: {{ include "wgnode.labels" "safeguard" }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [apiextensions.k8s.io]
        apiVersions: ["*"]
        resources: [customresourcedefinitions]
        resourceNames:
          - wireguards.vpn.wireguard-operator.io
          - wireguardpeers.vpn.wireguard-operator.io
          - wireguardpolicies.vpn.wireguard-operator.io
          - wireguardblocks.vpn.wireguard-operator.io
        operations: [DELETE]
  validations:
    - expression: "false"
      message: "wgnode keeps this definition, since every VPN peer and its key, or every policy or block, would go with it"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: wgnode-keep-definitions
  labels: {{ include "wgnode.labels" "safeguard" }}
spec:
  policyName: wgnode-keep-definitions
  validationActions: [Deny]
{{- end }}
