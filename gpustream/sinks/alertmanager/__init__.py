"""The `alertmanager` sink."""
