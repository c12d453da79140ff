apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
# Its name gets a hash of the files, so an edit of either rolls the replicas.
configMapGenerator:
  - name: company-worker
    files:
      - settings/company-worker.toml
      - settings/corrections.csv
labels:
  - pairs:
      app.kubernetes.io/name: company-worker
    includeSelectors: true
images:
  # Set newName to where you pushed the image.
  - name: company-worker
    newTag: 0.1.0
