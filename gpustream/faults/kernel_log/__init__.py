"""The faults of GPUs and NvSwitches in a kernel log, in any form that it is kept in."""
