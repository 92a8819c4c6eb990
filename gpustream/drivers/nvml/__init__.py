"""Reads NVIDIA GPUs through NVML, with the nvidia-ml-py bindings."""
