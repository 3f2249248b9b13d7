# Install with `kubectl apply -k deploy`. To pull the image from your registry, set newName below.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - wgnode.yaml
images:
  - name: wgnode
    newName: wgnode
    newTag: dev
# The controller runs this same image as the relay in WebSocket tunnel pods.
replacements:
  - source: {kind: Deployment, fieldPath: spec.template.spec.containers.0.image}
    targets:
      - select: {kind: Deployment}
        fieldPaths: ["spec.template.spec.containers.0.env.[name=IMAGE].value"]
