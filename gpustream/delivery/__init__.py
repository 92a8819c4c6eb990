"""Takes records from a sink's queue and writes them, with batching, deadlines and retries.

Start with `loop`, which explains how the other modules fit together.
"""
