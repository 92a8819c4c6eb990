"""Implements the `rdma` source: network ports, PCIe error counters and the host's memory."""
