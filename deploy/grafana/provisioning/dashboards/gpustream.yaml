apiVersion: 1
providers:
  - name: gpustream
    options: {path: /var/lib/grafana/dashboards}
