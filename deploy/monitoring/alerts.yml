# docs/operating.md has the remedies.
groups:
  - name: company-worker
    rules:
      - alert: CompanyWorkerAbsent
        expr: absent(company_worker_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica is running or can be scraped.
      - alert: CompanyWorkerNotReady
        expr: company_worker_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot ingest; its /readyz says why."
      - alert: CompanyWorkerStalled
        expr: company_worker_messages_in_flight > 0 and rate(company_worker_messages_acked_total[5m]) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} holds messages and acks none."
      - alert: CompanyWorkerRejects
        expr: sum by (reason) (increase(company_worker_messages_rejected_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Messages were rejected as {{ $labels.reason }}; see company-worker dead list."
      - alert: CompanyWorkerReconnecting
        expr: increase(company_worker_reconnects_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing its subscription."
      - alert: CompanyWorkerSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(company_worker_delivery_to_ack_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Messages take over 10 s from delivery to ack.
