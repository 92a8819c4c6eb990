"""Checks gpustream against the machine that it runs on. Everything here only reads."""
