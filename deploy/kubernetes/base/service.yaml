apiVersion: v1
kind: Service
metadata:
  name: company-worker
spec:
  # The lock routes work while RabbitMQ is down, when no replica is ready.
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: 8080, targetPort: http}
