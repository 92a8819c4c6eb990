"""Knows what GPU faults mean, finds them in kernel logs, and removes duplicate reports."""
