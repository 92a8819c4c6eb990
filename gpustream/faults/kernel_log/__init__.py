"""Finds the faults of GPUs and NvSwitches in a kernel log, in any form that it is kept in.

A log passes through these modules in order:

1. `forms` recognises the file's form, and `journal` rewrites structured forms as one entry a line.
2. `lines` picks out the few lines that hold a marker, such as "NVRM".
3. `parser` has `prefix` split off each line's time and host. It hands the kernel's message to the
   readers in `nvidia`, `amd`, `pcie` and `firmware`, which return a `Fault`.
4. `times` dates the fault, and `Fault.record` makes it an event.

`saved` does all this for a whole file, and the `kernel_log` source does it for a live log.
"""
