apiVersion: apps/v1
kind: Deployment
metadata:
  name: wgnode-controller
  namespace: wgnode-system
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: wgnode, app.kubernetes.io/component: controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: wgnode, app.kubernetes.io/component: controller}
    spec:
      serviceAccountName: wgnode-controller
      containers:
        - name: controller
          image: wgnode:dev
          args: [controller]
          env:
            - {name: WGNODE_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          resources:
            requests: {cpu: 20m, memory: 64Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
