# This pages for each of the agents' own alerts, with its severity, its action and its other labels.
groups:
  - name: gpustream-faults
    rules:
      - alert: gpustream_fault
        expr: gpustream_alert{severity=~"warning|critical", silenced=""} == 1
        annotations:
          summary: >-
            {{ $labels.rule }}{{ with $labels.code }} {{ . }}{{ end }} on {{ $labels.host }}
            {{- with $labels.index }} GPU {{ . }}{{ end }}
          description: >-
            {{ with $labels.action }}The action is {{ . }}. {{ end }}Run `gpustream alerts` on the node for the details.
          runbook_url: "docs/guides/on-call.md#{{ $labels.rule }}"
