"""The `gpustream` command."""
