"""Measures gpustream against its targets. `__main__` lists the cases."""
