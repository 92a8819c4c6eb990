"""Finding the cycle of a workload. No I/O, and time is passed in."""
