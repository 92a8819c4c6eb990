"""Prometheus text, in the dialects of gpustream, of dcgm-exporter and of RDC's plugin."""
