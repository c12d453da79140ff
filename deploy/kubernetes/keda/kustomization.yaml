apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - scaled-object.yaml
patches:
  # Or each apply would undo the autoscaler's choice.
  - target: {kind: Deployment, name: company-worker}
    patch: '[{"op": "remove", "path": "/spec/replicas"}]'
