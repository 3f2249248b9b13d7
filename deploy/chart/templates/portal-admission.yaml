{{- if .Values.portal.enabled }}
{{- $networks := list }}
{{- range .Values.portal.config.networks }}
{{- $networks = append $networks (printf "%s/%s" .namespace .name) }}
{{- end }}
{{- $labels := list }}
{{- range .Values.portal.config.labels }}
{{- range $key, $value := . }}
{{- $labels = append $labels (printf "%s=%v" $key $value) }}
{{- end }}
{{- end }}
# RBAC cannot limit the portal to some peers or fields. Without this, whoever took it over could give a
# peer routes or any label, or put their own key on a site.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: wgnode-confine-portal
  labels: {{ include "wgnode.labels" "portal" }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [vpn.wireguard-operator.io]
        apiVersions: ["*"]
        resources: [wireguardpeers]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: portal
      expression: request.userInfo.username == "system:serviceaccount:{{ .Values.portal.namespace }}:wgnode-portal"
  variables:
    - {name: own, expression: "'vpn.wireguard-operator.io/'"}
    - {name: isNew, expression: "request.operation == 'CREATE'"}
    - {name: before, expression: "variables.isNew ? dyn({'metadata': {}, 'spec': {}}) : dyn(oldObject)"}
    - {name: after, expression: "request.operation == 'DELETE' ? dyn(oldObject) : dyn(object)"}
    {{- range $side := list "before" "after" }}
    - {name: {{ $side }}Labels, expression: "variables.{{ $side }}.metadata.?labels.orValue({})"}
    - {name: {{ $side }}Notes, expression: "variables.{{ $side }}.metadata.?annotations.orValue({})"}
    - {name: {{ $side }}Spec, expression: "variables.{{ $side }}.?spec.orValue({})"}
    {{- end }}
    - name: origin
      expression: "(variables.isNew ? variables.afterLabels : variables.beforeLabels)[?(variables.own + 'enrolled-by')].orValue('')"
    - {name: wasRevoked, expression: "variables.beforeSpec.?disabled.orValue(false)"}
    - {name: isOwn, expression: "variables.origin == 'portal' && !variables.wasRevoked"}
    - name: fields
      expression: >-
        variables.isNew ? ['wireguardRef', 'owner', 'publicKey', 'expiresAt']
        : variables.isOwn ? ['owner', 'publicKey', 'expiresAt', 'disabled']
        : variables.wasRevoked ? [] : ['disabled']
    - name: notes
      expression: >-
        (['last-change'] + (variables.isNew ? ['issuer', 'subject'] : [])
        + (variables.isOwn ? ['device-name', 'group-labels', 'config-delivered'] : [])).map(name, variables.own + name)
    - {name: offeredLabels, expression: {{ append $labels "" | toJson | quote }}}
    - name: givenLabels
      expression: "string(variables.beforeNotes[?(variables.own + 'group-labels')].orValue('')).split(',')"
  validations:
    - message: the portal may only revoke a peer of wgnode peer add, and may touch none of a manifest
      expression: >-
        variables.origin == 'portal'
        || variables.origin == 'command' && !variables.isNew && (request.operation == 'UPDATE' || variables.wasRevoked)
    - message: the portal may only add a peer with a public key and an expiry to a network that it offers
      expression: >-
        (!variables.isNew || request.namespace + '/' + variables.afterSpec.wireguardRef in {{ append $networks "" | toJson }})
        && ['publicKey', 'expiresAt'].all(name, variables.afterSpec[?name].orValue('').trim() != ''
          || !variables.isNew && variables.beforeSpec[?name] == variables.afterSpec[?name])
    - message: the portal may not change this field of the spec
      expression: >-
        [variables.beforeSpec, variables.afterSpec].all(side, side.all(name,
          name in variables.fields || variables.beforeSpec[?name] == variables.afterSpec[?name]))
    - message: the portal may only give the labels of its settings, and take those that it gave
      expression: >-
        variables.afterLabels.all(key, variables.beforeLabels[?key] == variables.afterLabels[?key]
          || variables.isNew && key == variables.own + 'enrolled-by'
          || variables.isOwn && key + '=' + variables.afterLabels[key] in variables.offeredLabels)
        && variables.beforeLabels.all(key, key in variables.afterLabels || variables.isOwn && key in variables.givenLabels)
        && string(variables.afterNotes[?(variables.own + 'group-labels')].orValue('')).split(',').all(key,
          key == '' || key in variables.givenLabels || variables.offeredLabels.exists(label, label.startsWith(key + '=')))
    - message: the portal may not change this part of the metadata
      expression: >-
        [variables.beforeNotes, variables.afterNotes].all(side, side.all(key,
          key in variables.notes || variables.beforeNotes[?key] == variables.afterNotes[?key]))
        && ['finalizers', 'ownerReferences'].all(name, variables.before.metadata[?name] == variables.after.metadata[?name])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: wgnode-confine-portal
  labels: {{ include "wgnode.labels" "portal" }}
spec:
  policyName: wgnode-confine-portal
  validationActions: [Deny]
{{- end }}
