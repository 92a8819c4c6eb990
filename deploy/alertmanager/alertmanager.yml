# This routes gpustream's alerts by what has to be done. Replace the URLs and the key with your own.
# The receivers use Alertmanager's stock templates, and add each alert's `description`.
route:
  receiver: chat
  # One cause on many GPUs is one notification.
  group_by: [alertname, code, severity, action]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 12h
  routes:
    - matchers: [severity = info]
      receiver: nobody
    # A rule's `labels` can send its alerts to the team that owns it.
    - matchers: [team = vision]
      receiver: vision-team
    # A repair can wait for the morning once the node is drained, so this is a ticket as well.
    - matchers: [action = contact_support]
      receiver: hardware-tickets
      continue: true
    - matchers: [severity = critical]
      receiver: on-call

receivers:
  - name: nobody
  - name: chat
    slack_configs:
      - &slack
        api_url: https://hooks.slack.com/services/CHAT
        send_resolved: true
        title: '[{{ .Status | toUpper }}] {{ .GroupLabels.severity }} {{ .GroupLabels.alertname }} {{ .GroupLabels.code }}'
        title_link: '{{ if match "^https?://" .CommonAnnotations.runbook_url }}{{ .CommonAnnotations.runbook_url }}{{ else }}{{ .ExternalURL }}{{ end }}'
        # A job's name must not act as a mention or a link.
        text: |-
          {{ range .Alerts }}{{ .Annotations.description | reReplaceAll "&" "&amp;" | reReplaceAll "<" "&lt;" | reReplaceAll ">" "&gt;" }}
          {{ end }}
  - name: vision-team
    slack_configs:
      - <<: *slack
        api_url: https://hooks.slack.com/services/VISION
  - name: hardware-tickets
    webhook_configs:
      - url: https://tickets.example.com/gpus
  - name: on-call
    pagerduty_configs:
      - routing_key: YOUR_INTEGRATION_KEY
        url: https://events.pagerduty.com/v2/enqueue
        severity: critical
        description: '{{ (index .Alerts 0).Annotations.description }}'
