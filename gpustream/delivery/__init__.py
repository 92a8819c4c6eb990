"""Takes records from a sink's queue and writes them, with batching, deadlines and retries."""
