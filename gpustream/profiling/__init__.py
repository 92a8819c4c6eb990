"""Finds the cycle of a repeating workload. Nothing here does I/O or reads a clock."""
