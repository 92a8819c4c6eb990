# This is a starting point for /etc/gpustream/server.yaml. The tokens go in
# /etc/gpustream/server-environment; make each with `openssl rand -hex 24`.
name: server
sources:
  - type: server
    listen: ":9410"
    agent_token: ${GPUSTREAM_AGENT_TOKEN}
    user_token: ${GPUSTREAM_TOKEN}
    # tls: {cert: /etc/gpustream/server.pem}
    # kafka: {brokers: "kafka1:9092", topic: gpu.telemetry}

sinks:
  - {type: stdout, format: text, records: [alert]}
  # - {type: webhook, url: "${SLACK_WEBHOOK}", min_severity: warning}
