global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: pleat
    authorization:
      credentials_file: /run/secrets/admin_token
    static_configs:
      - targets: ["pleat:8787"]
