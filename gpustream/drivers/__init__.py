"""Reads GPUs through their vendors' libraries, each of which runs in a child process.

A vendor's call can hang for good or crash, and only a process can be abandoned when that happens.

- `protocol` defines `Driver`, which `nvml`, `amdsmi`, `dcgm` and `simulated` implement.
- `supervisor` and `process` run in the agent. They start the child, and replace it when it fails.
- `child` is the child's main loop, `poller` makes its polls, and `wire` lists its messages.

Every module but `supervisor` and `process` may be loaded in the child, so it imports as little as
it can.
"""
