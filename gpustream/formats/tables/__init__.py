"""Tables of samples that people have: logs of nvidia-smi, and gpustream's own CSV."""
