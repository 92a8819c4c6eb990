"""`gpustream top`."""
