"""A running nv-hostengine, through the Python bindings of DCGM 3 or 4."""
