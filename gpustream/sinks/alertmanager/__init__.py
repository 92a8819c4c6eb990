"""Implements the `alertmanager` sink, which sends alerts to Prometheus's Alertmanager."""
