apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: company-worker
spec:
  maxUnavailable: 1
  # A database outage makes every replica unready, which must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: company-worker
