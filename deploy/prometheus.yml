global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["localhost:9093"]

scrape_configs:
  # Keep this name if you can: the rules then detect an exporter that never started.
  - job_name: jobwatch
    static_configs:
      - targets: ["localhost:10187"]
    # If the exporter has a --web.config.file (docs/login.md):
    # scheme: https
    # tls_config: {ca_file: ca.pem}
    # basic_auth: {username: prometheus, password_file: jobwatch-password}
