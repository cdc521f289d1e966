# Scrapes a daemon that has `listen` and `metrics_token_file` set. Off loopback it needs TLS, and
# then `scheme: https` here.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: bellows
    authorization:
      credentials_file: metrics.token
    static_configs:
      - targets: ["127.0.0.1:9788"]
