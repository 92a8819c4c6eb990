"""What is done to records on their way. No I/O and no clock: only record time."""
