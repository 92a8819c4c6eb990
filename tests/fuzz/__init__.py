TARGETS = (
    "kernel_log",
    "tables",
    "json_lines",
    "spool",
    "kubelet",
    "counters_file",
    "prometheus_answers",
    "prometheus_page",
)
