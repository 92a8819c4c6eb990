"""Tables of samples that people have: logs of the vendors' tools, and gpustream's own CSV."""
