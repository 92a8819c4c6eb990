"""Implements the `kubernetes` sink, which annotates a node with the state of its GPUs."""
