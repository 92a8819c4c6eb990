"""Raises `storage_down`, `sink_down` and `records_lost`, when the agent is not delivering."""
