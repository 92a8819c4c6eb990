"""Raises the alerts that say the agent itself is not delivering: one module for each alert."""
