"""Rule tests: what `gpustream test` reads and runs."""
