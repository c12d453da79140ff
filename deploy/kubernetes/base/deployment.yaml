apiVersion: apps/v1
kind: Deployment
metadata:
  name: company-worker
spec:
  replicas: 2
  # A replica that ends at start, as for a wrong password, then stops the rollout.
  minReadySeconds: 20
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Longer than the preStop pause and worker.drain_timeout together.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: company-worker
          env:
            - {name: COMPANY_WORKER_CONFIG, value: /settings/company-worker.toml}
            - {name: COMPANY_WORKER__AMQP__URL_FILE, value: /secrets/amqp-url}
            - {name: COMPANY_WORKER__MONGO__URL_FILE, value: /secrets/mongo-url}
            - {name: COMPANY_WORKER__HTTP__TOKEN_FILE, value: /secrets/http-token}
          ports:
            - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          # Readiness routes only lock calls, which work while RabbitMQ is down and /readyz fails.
          # A replica with new rules is not ready until the old ones stop, so /readyz would stall a rollout.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            # Goes on answering until every node has taken this pod out of the Service.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            # The files in /tmp are unlinked, so its sizeLimit may not see them. The request keeps
            # that much of the node's disk free for them.
            requests: {cpu: 100m, memory: 64Mi, ephemeral-storage: 5Gi}
            # A replica stays under 256 MiB. The rest is for a command that is run beside it.
            limits: {memory: 384Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: settings, mountPath: /settings, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secrets
          secret: {secretName: company-worker, defaultMode: 0440}
        - name: settings
          configMap: {name: company-worker}
        # For large messages, up to worker.max_spool_bytes, and the temporary files of dedupe.
        - name: tmp
          emptyDir: {sizeLimit: 5Gi}
