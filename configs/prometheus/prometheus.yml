# This configuration scrapes one Slotbook. docs/monitoring.md describes the metrics and the alerts.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: slotbook  # alerts.yml refers to this name.
    authorization:
      credentials_file: slotbook.key  # This file holds what `slotbook key create --role reader` prints.
    static_configs:
      # One address for each cluster is enough, since any gateway gives the metrics of them all.
      - targets: ["127.0.0.1:8000"]
