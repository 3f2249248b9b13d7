# Install with `kubectl apply -k deploy`. To pull the image from your registry, set newName below.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - crds.yaml
  - 00-namespace.yaml
  - rbac.yaml
  - agent.yaml
  - controller.yaml
images:
  - name: wgnode
    newName: wgnode
    newTag: dev
