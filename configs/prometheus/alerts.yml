# Prometheus alert rules for Slotbook. docs/monitoring.md says what to do about each.
groups:
  - name: slotbook-control
    rules:
      - alert: SlotbookDown
        expr: up{job="slotbook"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Slotbook cannot be scraped."
      - alert: SlotbookLedgerDown
        expr: slotbook_ledger_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The ledger does not answer, and gateways admit nothing after 60 s without it."
      - alert: SlotbookLedgerUnwritable
        expr: slotbook_ledger_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The ledger cannot write, so no booking starts and no money is set aside."
      - alert: SlotbookLedgerNotCompacting
        expr: slotbook_ledger_compacting == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The ledger cannot compact its log, or load its history."
      - alert: SlotbookNoDriver
        expr: slotbook_driver_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No driver runs, so no booking starts and no engine or node is looked after."
      - alert: SlotbookReconcileErrors
        expr: sum by (instance) (increase(slotbook_reconcile_errors_total[5m])) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The reconciler keeps failing."
      - alert: SlotbookLedgerSlow
        expr: histogram_quantile(0.9, sum by (instance, le) (rate(slotbook_ledger_write_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the ledger's writes take over a second."
      - alert: SlotbookFault
        expr: slotbook_faults > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The ledger, a provider, a webhook or a node has a fault."

  - name: slotbook-gateways
    rules:
      - alert: SlotbookGatewayDown
        expr: slotbook_gateway_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway on {{ $labels.node }} does not answer, so its engines serve nothing."
      - alert: SlotbookGatewayCutOff
        expr: slotbook_gateway_ledger_silence_seconds > 30 and on (instance) slotbook_ledger_up == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The gateway on {{ $labels.node }} does not reach the ledger."
      - alert: SlotbookUsageLagging
        expr: slotbook_usage_unshipped_seconds > 120
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Usage on {{ $labels.node }} is not being booked."
      - alert: SlotbookJournalUnwritable
        expr: slotbook_journal_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The gateway on {{ $labels.node }} cannot record usage, and refuses spot requests."
      - alert: SlotbookRequestsFailing
        expr: >-
          sum by (instance, model) (rate(slotbook_requests_total{outcome="failed"}[5m]))
          / sum by (instance, model) (rate(slotbook_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.model }} fail."
      - alert: SlotbookQueueStuck
        expr: max by (instance, model, tier) (slotbook_queue_oldest_seconds{tier!="batch"}) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} ({{ $labels.tier }}) keep waiting over 10 s."

  - name: slotbook-promises
    rules:
      - alert: SlotbookBookingDown
        expr: slotbook_bookings{state="down"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A booking of {{ or $labels.model `bare GPUs` }} is not being served."
      - alert: SlotbookBookingLate
        expr: slotbook_bookings{state="late"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A booking of {{ or $labels.model `bare GPUs` }} is past its start, and not active."
      - alert: SlotbookBookingFailed
        expr: increase(slotbook_bookings_failed_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A booking of {{ or $labels.model `bare GPUs` }} has failed."
      - alert: SlotbookSeatsMissing
        expr: >-
          sum by (instance, model) (rate(slotbook_seat_requests_total{terms="missed"}[15m]))
          / sum by (instance, model) (rate(slotbook_seat_requests_total[15m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of seats' requests to {{ $labels.model }} miss their terms."

  - name: slotbook-fleet
    rules:
      - alert: SlotbookNodeUnreachable
        expr: slotbook_nodes{state="unreachable"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A node does not answer."
      - alert: SlotbookNodeLost
        expr: slotbook_nodes{state="lost"} > min_over_time(slotbook_nodes{state="lost"}[30m])
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A node has left the cluster without being drained."
      - alert: SlotbookDeviceOutOfService
        expr: slotbook_device_state{state=~"lost|restart_required"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.node }} is {{ $labels.state }}."
      - alert: SlotbookDeviceHot
        expr: slotbook_device_temperature_celsius > 85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.node }} is above 85 °C."
      - alert: SlotbookEngineRestarting
        expr: increase(slotbook_engine_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "An engine of {{ $labels.model }} on {{ $labels.node }} keeps restarting."
      - alert: SlotbookReplicaFailed
        expr: max_over_time(slotbook_replicas{state="failed"}[3m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A replica of {{ $labels.model }} has failed."
      - alert: SlotbookTooFewReplicas
        expr: slotbook_replicas{state="ready"} < ignoring (state) slotbook_min_replicas
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has fewer replicas than its min_replicas."
