# docs/operating.md has the remedies, and `promtool test rules alerts.test.yml` tests the rules.
groups:
  - name: company-worker
    rules:
      - alert: CompanyWorkerAbsent
        expr: absent(company_worker_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica is running or can be scraped.
      - alert: CompanyWorkerDown
        # A target that was a replica is still listed, but does not answer.
        expr: up == 0 and on (job, instance) max_over_time(company_worker_ready[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has stopped or cannot be scraped."
      - alert: CompanyWorkerFewerReplicas
        # Service discovery can drop a lost replica's target. The quantile passes over a rollout's
        # extra replica. Scaling down on purpose looks the same, so remove this under an autoscaler.
        expr: |
          count by (job) (company_worker_ready)
            < floor(quantile_over_time(0.75, count by (job) (company_worker_ready)[2h:1m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Fewer replicas are running than before: {{ $value }}."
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
      - alert: CompanyWorkerRecordsWaiting
        expr: company_worker_records_waiting > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds records that MongoDB fails; its log says why."
      # Every replica exports each queue's depth, so these two take the maximum and not the sum.
      - alert: CompanyWorkerBacklog
        # It has not fallen by even 1% in 15 minutes.
        expr: |
          max by (job, input) (company_worker_queue_messages{queue="work"})
            >= 0.99 * (max by (job, input) (company_worker_queue_messages{queue="work"} offset 15m) > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The backlog of the input {{ $labels.input }} is not shrinking."
      - alert: CompanyWorkerUnconsumed
        # A standby is ready, so no other alert says that something else holds the queue's lock.
        expr: |
          sum by (job, input) (company_worker_input_role{role!="standby"}) == 0
            and max by (job, input) (company_worker_queue_messages{queue="work"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Messages wait for the input {{ $labels.input }}, and no replica consumes them."
      - alert: CompanyWorkerNotShared
        expr: |
          sum by (job, input) (company_worker_input_role{role="standby"}) > 0
            and sum by (job, input) (company_worker_input_role{role!="standby"}) == 1
            and max by (job, input) (company_worker_queue_messages{queue="work"}) > 50000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Replicas stand by while the input {{ $labels.input }} has a backlog; see company-worker status."
      - alert: CompanyWorkerTimesAhead
        expr: sum by (job) (increase(company_worker_times_ahead_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Records have times that are over five minutes ahead; check the clocks and time zones.
      - alert: CompanyWorkerDeadLetters
        # `dead list` takes the letters out for a moment, which must not resolve the alert.
        expr: max by (job, input) (max_over_time(company_worker_queue_messages{queue="dead"}[3m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The input {{ $labels.input }} has dead letters; see company-worker dead list."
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
      - alert: CompanyWorkerRulesDiffer
        # A replica of a release that exports no fingerprint counts as one more set of rules.
        expr: |
          count by (job) (count by (job, fingerprint) (
            company_worker_rules_info or on (job, instance) company_worker_ready
          )) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Replicas merge by {{ $value }} different sets of rules, so some of them wait."
      - alert: CompanyWorkerFieldMissing
        # The share of records that have the field is under half of last week's. The second
        # condition passes over small samples: at that share, 50 records would have had the field.
        expr: |
          sum by (job, input, field) (increase(company_worker_field_values_total{outcome="present"}[30m]))
            < 0.5 * (
              sum by (job, input, field) (increase(company_worker_field_values_total[30m]))
                * sum by (job, input, field) (increase(company_worker_field_values_total{outcome="present"}[7d] offset 30m))
                / sum by (job, input, field) (increase(company_worker_field_values_total[7d] offset 30m))
              >= 50
            )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Far fewer records of the input {{ $labels.input }} have {{ $labels.field }} than before."
      - alert: CompanyWorkerInputQuiet
        # 26 hours suit a daily crawl. Change both to a little over your crawlers' longest pause.
        expr: |
          sum by (job, input) (increase(company_worker_input_messages_acked_total[26h])) == 0
            and sum by (job, input) (increase(company_worker_input_messages_acked_total[7d] offset 26h)) > 0
        labels: {severity: warning}
        annotations:
          summary: "The input {{ $labels.input }} has gone quiet."
