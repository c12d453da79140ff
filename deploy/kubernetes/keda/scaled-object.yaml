apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: company-worker
spec:
  secretTargetRef:
    # Not amqp-url, which may be a list: KEDA takes a single URL, with its vhost written out.
    # KEDA dials from its own namespace, so the host is like rabbitmq.NAMESPACE.svc.cluster.local.
    - {parameter: host, name: company-worker, key: keda-amqp-url}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: company-worker
spec:
  scaleTargetRef:
    name: company-worker
  # Further replicas only stand by unless every record brings a time: its observed_at, or the
  # broker's timestamp_in_ms (see deploy/rabbitmq.conf). The alert NotShared tells of idle ones.
  # One replica stays for the lock routes. Past a few, MongoDB is the limit.
  minReplicaCount: 1
  maxReplicaCount: 4
  triggers:
    - type: rabbitmq
      metadata:
        protocol: amqp
        queueName: companies
        mode: QueueLength
        value: "50000"
      authenticationRef:
        name: company-worker
