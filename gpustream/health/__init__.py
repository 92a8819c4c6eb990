"""What faults mean."""
