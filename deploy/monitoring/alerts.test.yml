# promtool test rules deploy/monitoring/alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: a healthy deployment with a rollout and a shrinking backlog raises nothing
    interval: 1m
    input_series:
      - {series: 'company_worker_ready{job="w",instance="a"}', values: 1x90}
      - {series: 'company_worker_ready{job="w",instance="b"}', values: 1x42 stale}
      - {series: 'company_worker_ready{job="w",instance="c"}', values: _x40 1x50}
      - {series: 'up{job="w",instance="another-program"}', values: 0x90}
      - {series: 'company_worker_records_waiting{job="w",instance="a"}', values: 0x50 3x5 0x35}
      - {series: 'company_worker_queue_messages{job="w",input="idle",queue="work"}', values: 0x90}
      - {series: 'company_worker_queue_messages{job="w",input="idle",queue="dead"}', values: 0x90}
      - {series: 'company_worker_queue_messages{job="w",input="big",queue="work"}', values: 0x20 90000-1000x70}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[90m])', eval_time: 90m, exp_samples: []}

  - name: one of two replicas stops answering
    interval: 1m
    input_series:
      - {series: 'company_worker_ready{job="w",instance="a"}', values: 1x240}
      - {series: 'company_worker_ready{job="w",instance="b"}', values: 0x1 1x28 stale}
      - {series: 'up{job="w",instance="a"}', values: 1x240}
      - {series: 'up{job="w",instance="b"}', values: 1x30 0x210}
    alert_rule_test:
      - {alertname: CompanyWorkerDown, eval_time: 33m, exp_alerts: []}
      - alertname: CompanyWorkerDown
        eval_time: 4h
        exp_alerts:
          - exp_labels: {severity: warning, job: w, instance: b}
            exp_annotations: {summary: b has stopped or cannot be scraped.}

  - name: a replica's target disappears, and then the last one's
    interval: 1m
    input_series:
      - {series: 'company_worker_ready{job="w",instance="a"}', values: 1x60 stale}
      - {series: 'company_worker_ready{job="w",instance="b"}', values: 1x30 stale}
    alert_rule_test:
      - alertname: CompanyWorkerFewerReplicas
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, job: w}
            exp_annotations: {summary: "Fewer replicas are running than before: 1."}
      - alertname: CompanyWorkerAbsent
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No replica is running or can be scraped.}

  - name: a backlog that stays or grows raises one alert for its input
    interval: 1m
    input_series:
      - {series: 'company_worker_queue_messages{job="w",instance="a",input="flat",queue="work"}', values: 500x60}
      - {series: 'company_worker_queue_messages{job="w",instance="b",input="flat",queue="work"}', values: 500x60}
      - {series: 'company_worker_queue_messages{job="w",instance="a",input="rising",queue="work"}', values: 1+50x60}
    alert_rule_test:
      - {alertname: CompanyWorkerBacklog, eval_time: 20m, exp_alerts: []}
      - alertname: CompanyWorkerBacklog
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: w, input: flat}
            exp_annotations: {summary: The backlog of the input flat is not shrinking.}
          - exp_labels: {severity: warning, job: w, input: rising}
            exp_annotations: {summary: The backlog of the input rising is not shrinking.}

  - name: dead letters alert for as long as they remain, even while they are listed
    interval: 1m
    input_series:
      - {series: 'company_worker_queue_messages{job="w",input="default",queue="dead"}', values: 2x299 0 2x9 0x10}
    alert_rule_test:
      - alertname: CompanyWorkerDeadLetters
        eval_time: 5h
        exp_alerts:
          - exp_labels: {severity: warning, job: w, input: default}
            exp_annotations: {summary: The input default has dead letters; see company-worker dead list.}
      - {alertname: CompanyWorkerDeadLetters, eval_time: 5h15m, exp_alerts: []}

  - name: a replica in trouble raises each of the other alerts
    interval: 1m
    input_series:
      - {series: 'company_worker_ready{instance="a"}', values: 0x20}
      - {series: 'company_worker_records_waiting{instance="a"}', values: 1x20}
      - {series: 'company_worker_messages_in_flight{instance="a"}', values: 5x20}
      - {series: 'company_worker_messages_acked_total{instance="a"}', values: 9x20}
      - {series: 'company_worker_messages_rejected_total{reason="invalid"}', values: 0+1x20}
      - {series: 'company_worker_reconnects_total{instance="a"}', values: 0+1x20}
      - {series: 'company_worker_delivery_to_ack_seconds_bucket{le="16.384"}', values: 0x20}
      - {series: 'company_worker_delivery_to_ack_seconds_bucket{le="+Inf"}', values: 0+9x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="CompanyWorkerNotReady"}', value: 1}
          - {labels: '{alertname="CompanyWorkerRecordsWaiting"}', value: 1}
          - {labels: '{alertname="CompanyWorkerStalled"}', value: 1}
          - {labels: '{alertname="CompanyWorkerRejects"}', value: 1}
          - {labels: '{alertname="CompanyWorkerReconnecting"}', value: 1}
          - {labels: '{alertname="CompanyWorkerSlow"}', value: 1}

  - name: rules that differ for longer than a rollout
    interval: 1m
    input_series:
      - {series: 'company_worker_rules_info{job="rollout",instance="a",fingerprint="1"}', values: 1x15 stale}
      - {series: 'company_worker_rules_info{job="rollout",instance="b",fingerprint="2"}', values: _x10 1x30}
      - {series: 'company_worker_rules_info{job="rollout",instance="c",fingerprint="2"}', values: _x12 1x28}
      - {series: 'company_worker_ready{job="rollout",instance="c"}', values: _x12 1x28}
      - {series: 'company_worker_rules_info{job="stuck",instance="a",fingerprint="1"}', values: 1x40}
      - {series: 'company_worker_rules_info{job="stuck",instance="b",fingerprint="2"}', values: _x10 1x30}
      - {series: 'company_worker_rules_info{job="older",instance="a",fingerprint="1"}', values: 1x40}
      - {series: 'company_worker_ready{job="older",instance="b"}', values: _x10 1x30}
    alert_rule_test:
      - {alertname: CompanyWorkerRulesDiffer, eval_time: 15m, exp_alerts: []}
      - alertname: CompanyWorkerRulesDiffer
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: stuck}
            exp_annotations: {summary: "Replicas merge by 2 different sets of rules, so some of them wait."}
          - exp_labels: {severity: warning, job: older}
            exp_annotations: {summary: "Replicas merge by 2 different sets of rules, so some of them wait."}

  - name: a field goes blank or invalid, in a steady crawl or in a short one
    interval: 1m
    input_series:
      - {series: 'company_worker_field_values_total{job="w",instance="a",input="steady",field="address",outcome="present"}', values: 0+90x120 10800x60}
      - {series: 'company_worker_field_values_total{job="w",instance="a",input="steady",field="address",outcome="absent"}', values: 0+10x120 1300+100x60}
      - {series: 'company_worker_field_values_total{job="w",instance="a",input="steady",field="staff",outcome="present"}', values: 0+100x120 12000x60}
      - {series: 'company_worker_field_values_total{job="w",instance="a",input="steady",field="staff",outcome="invalid"}', values: 0x120 100+100x60}
      - {series: 'company_worker_field_values_total{job="w",instance="a",input="short",field="address",outcome="present"}', values: 0 300x180}
      - {series: 'company_worker_field_values_total{job="w",instance="a",input="short",field="address",outcome="absent"}', values: 0x135 300x45}
      # These raise nothing: a slight dip, a field that was always rare, a few records, and none.
      - {series: 'company_worker_field_values_total{job="w",instance="a",input="steady",field="city",outcome="present"}', values: 0+100x120 12070+70x60}
      - {series: 'company_worker_field_values_total{job="w",instance="a",input="steady",field="city",outcome="absent"}', values: 0x120 30+30x60}
      - {series: 'company_worker_field_values_total{job="w",instance="a",input="steady",field="fax",outcome="present"}', values: 0+1x120 120x60}
      - {series: 'company_worker_field_values_total{job="w",instance="a",input="steady",field="fax",outcome="absent"}', values: 0+99x180}
      - {series: 'company_worker_field_values_total{job="w",instance="a",input="few",field="address",outcome="present"}', values: 0+90x100 9000x80}
      - {series: 'company_worker_field_values_total{job="w",instance="a",input="few",field="address",outcome="absent"}', values: 0x135 20x45}
      - {series: 'company_worker_field_values_total{job="w",instance="a",input="ended",field="address",outcome="present"}', values: 0+90x100 9000x80}
      - {series: 'company_worker_field_values_total{job="w",instance="a",input="ended",field="address",outcome="absent"}', values: 0x180}
    alert_rule_test:
      - {alertname: CompanyWorkerFieldMissing, eval_time: 2h, exp_alerts: []}
      - alertname: CompanyWorkerFieldMissing
        eval_time: 2h30m
        exp_alerts:
          - exp_labels: {severity: warning, job: w, input: steady, field: address}
            exp_annotations: {summary: Far fewer records of the input steady have address than before.}
          - exp_labels: {severity: warning, job: w, input: steady, field: staff}
            exp_annotations: {summary: Far fewer records of the input steady have staff than before.}
          - exp_labels: {severity: warning, job: w, input: short, field: address}
            exp_annotations: {summary: Far fewer records of the input short have address than before.}

  - name: an input goes quiet, unlike a daily one, an unused one, and one whose replica was replaced
    interval: 1h
    input_series:
      - {series: 'company_worker_input_messages_acked_total{job="w",instance="a",input="stopped"}', values: 0+100x24 2400x48}
      - {series: 'company_worker_input_messages_acked_total{job="w",instance="a",input="daily"}', values: 0 500x23 1000x24 1500x23}
      - {series: 'company_worker_input_messages_acked_total{job="w",instance="a",input="unused"}', values: 0x72}
      - {series: 'company_worker_input_messages_acked_total{job="w",instance="a",input="moved"}', values: 0+100x24 stale}
      - {series: 'company_worker_input_messages_acked_total{job="w",instance="b",input="moved"}', values: _x24 0+100x48}
    alert_rule_test:
      - {alertname: CompanyWorkerInputQuiet, eval_time: 48h30m, exp_alerts: []}
      - alertname: CompanyWorkerInputQuiet
        eval_time: 60h
        exp_alerts:
          - exp_labels: {severity: warning, job: w, input: stopped}
            exp_annotations: {summary: The input stopped has gone quiet.}

  - name: a standby raises an alert only beside a backlog that nobody consumes or shares
    interval: 1m
    input_series:
      - {series: 'company_worker_input_role{job="w",input="calm",role="active"}', values: 1x20}
      - {series: 'company_worker_input_role{job="w",input="calm",role="sharing"}', values: 0x20}
      - {series: 'company_worker_input_role{job="w",input="calm",role="standby"}', values: 1x20}
      - {series: 'company_worker_queue_messages{job="w",input="calm",queue="work"}', values: 10x20}
      - {series: 'company_worker_input_role{job="w",input="shared",role="active"}', values: 1x20}
      - {series: 'company_worker_input_role{job="w",input="shared",role="sharing"}', values: 1x20}
      - {series: 'company_worker_input_role{job="w",input="shared",role="standby"}', values: 0x20}
      - {series: 'company_worker_queue_messages{job="w",input="shared",queue="work"}', values: 90000x20}
      - {series: 'company_worker_input_role{job="w",input="alone",role="active"}', values: 1x20}
      - {series: 'company_worker_input_role{job="w",input="alone",role="sharing"}', values: 0x20}
      - {series: 'company_worker_input_role{job="w",input="alone",role="standby"}', values: 1x20}
      - {series: 'company_worker_queue_messages{job="w",input="alone",queue="work"}', values: 90000x20}
      - {series: 'company_worker_input_role{job="w",input="stuck",role="active"}', values: 0x20}
      - {series: 'company_worker_input_role{job="w",input="stuck",role="sharing"}', values: 0x20}
      - {series: 'company_worker_input_role{job="w",input="stuck",role="standby"}', values: 2x20}
      - {series: 'company_worker_queue_messages{job="w",input="stuck",queue="work"}', values: 90000x20}
      - {series: 'company_worker_input_role{job="w",input="empty",role="active"}', values: 0x20}
      - {series: 'company_worker_input_role{job="w",input="empty",role="sharing"}', values: 0x20}
      - {series: 'company_worker_input_role{job="w",input="empty",role="standby"}', values: 2x20}
      - {series: 'company_worker_queue_messages{job="w",input="empty",queue="work"}', values: 0x20}
    alert_rule_test:
      - alertname: CompanyWorkerUnconsumed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: w, input: stuck}
            exp_annotations: {summary: "Messages wait for the input stuck, and no replica consumes them."}
      - alertname: CompanyWorkerNotShared
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: w, input: alone}
            exp_annotations: {summary: Replicas stand by while the input alone has a backlog; see company-worker status.}

  - name: a producer's clock is ahead for a while
    interval: 1m
    input_series:
      - {series: 'company_worker_times_ahead_total{job="w",instance="a"}', values: 0x10 5x40}
    alert_rule_test:
      - alertname: CompanyWorkerTimesAhead
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: w}
            exp_annotations: {summary: Records have times that are over five minutes ahead; check the clocks and time zones.}
      - {alertname: CompanyWorkerTimesAhead, eval_time: 40m, exp_alerts: []}
