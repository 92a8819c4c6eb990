"""What each job has used. No I/O, and time is passed in."""
