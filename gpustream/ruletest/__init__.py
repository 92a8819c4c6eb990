"""Reads and runs the rule tests of `gpustream test`."""
