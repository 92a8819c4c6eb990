# These rules have Prometheus report an agent that has died, or that cannot see its GPUs.
# Add this file to `rule_files`.
# The rules find every target that has served gpustream's own metrics, whatever its job is called.
# Each rule also matches its own alert, so that it fires for as long as the target is down.
groups:
  - name: gpustream
    rules:
      - alert: agent_silent
        expr: |
          up == 0 and on (job, instance) (
            last_over_time(gpustream_alerts{severity="critical"}[1d]) > 0
            or last_over_time(ALERTS{alertname="agent_silent", severity="critical"}[1h])
          )
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: gpustream on {{ $labels.instance }} stopped answering while a critical alert was firing.
          description: >-
            The fault is not known to be over, even if its alert is shown as resolved.
            Keep work off the node, and check that the node and the agent are running.
          runbook_url: docs/guides/on-call.md#agent_silent

      - alert: agent_silent
        expr: |
          up == 0 and on (job, instance) (
            last_over_time(gpustream_alerts{severity="critical"}[1d]) == 0
            or last_over_time(ALERTS{alertname="agent_silent", severity="warning"}[1h])
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: gpustream on {{ $labels.instance }} stopped answering.
          description: Nothing is watching this node's GPUs. Check that the node and the agent are running.
          runbook_url: docs/guides/on-call.md#agent_silent

      - alert: agent_blind
        expr: gpustream_blind == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: gpustream on {{ $labels.instance }} cannot see whether its GPUs are healthy.
          description: Run `gpustream alerts --check` on the node, which says why.
          runbook_url: docs/guides/on-call.md#agent_blind
