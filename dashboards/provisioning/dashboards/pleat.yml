apiVersion: 1
providers:
  - name: pleat
    folder: pleat
    type: file
    options:
      path: /var/lib/grafana/dashboards/pleat
