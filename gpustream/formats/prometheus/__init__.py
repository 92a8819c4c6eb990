"""Writes and reads Prometheus series in three dialects: gpustream's, dcgm-exporter's and RDC's."""
