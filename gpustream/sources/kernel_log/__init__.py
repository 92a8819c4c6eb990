"""Follows /dev/kmsg, a text log or a pipe, for the `kernel_log` source. Start at `source`."""
