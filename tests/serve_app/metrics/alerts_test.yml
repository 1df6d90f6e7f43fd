# For `promtool test rules`.
rule_files:
  - ../../../configs/prometheus/alerts.yml

tests:
  - name: A driver that is replaced at once wakes nobody, and one that stays away does
    interval: 1m
    input_series:
      - {series: 'slotbook_driver_up{instance="a"}', values: 1 0 1 1 0 0 0}
    alert_rule_test:
      - {alertname: SlotbookNoDriver, eval_time: 1m}
      - {alertname: SlotbookNoDriver, eval_time: 3m}
      - alertname: SlotbookNoDriver
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "No driver runs, so no booking starts and no engine or node is looked after."}

  - name: A gateway is cut off only if the ledger itself is up
    interval: 1m
    input_series:
      - {series: 'slotbook_ledger_up{instance="a"}', values: 0 0 0 1 1}
      - {series: 'slotbook_gateway_ledger_silence_seconds{instance="a", node="one"}', values: 40+60x4}
    alert_rule_test:
      - {alertname: SlotbookGatewayCutOff, eval_time: 2m}
      - alertname: SlotbookGatewayCutOff
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: a, node: one, severity: critical}
            exp_annotations: {summary: The gateway on one does not reach the ledger.}

  - name: Failures count over all nodes, and refusals do not
    interval: 1m
    input_series:
      - {series: 'slotbook_requests_total{instance="a", node="one", model="m", outcome="completed"}', values: 0+90x15}
      - {series: 'slotbook_requests_total{instance="a", node="two", model="m", outcome="failed"}', values: 0+10x15}
      - {series: 'slotbook_requests_total{instance="a", node="one", model="n", outcome="refused"}', values: 0+99x15}
      - {series: 'slotbook_requests_total{instance="a", node="two", model="n", outcome="failed"}', values: 0+1x15}
    alert_rule_test:
      - alertname: SlotbookRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, model: m, severity: critical}
            exp_annotations: {summary: Over 5% of the requests to m fail.}

  - name: A lost node is news for half an hour, and a missing replica for as long as it is missing
    interval: 1m
    input_series:
      - {series: 'slotbook_nodes{instance="a", state="lost"}', values: 3 3 4+0x40}
      - {series: 'slotbook_replicas{instance="a", model="m", state="ready"}', values: 2 2 1+0x40}
      - {series: 'slotbook_min_replicas{instance="a", model="m"}', values: 2+0x42}
    alert_rule_test:
      - alertname: SlotbookNodeLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, state: lost, severity: warning}
            exp_annotations: {summary: A node has left the cluster without being drained.}
      - {alertname: SlotbookNodeLost, eval_time: 40m}
      - alertname: SlotbookTooFewReplicas
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, model: m, severity: warning}
            exp_annotations: {summary: m has fewer replicas than its min_replicas.}
