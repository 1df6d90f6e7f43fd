# Scrapes one Slotbook. docs/monitoring.md describes the metrics and the alerts.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: slotbook  # alerts.yml goes by this name
    authorization:
      credentials_file: slotbook.key  # the key that `slotbook key create --role reader` prints
    static_configs:
      # One address for each cluster: any gateway gives the figures of them all.
      - targets: ["127.0.0.1:8000"]
