"""Talks to the brokers for the `kafka` source. `runtime/fleet` decides what to read and to save.

- `options` has the options. `source` opens a `connection`, which holds the other parts.
- `topics` watches the partitions and their leaders.
- `membership` takes part in the consumer group, whose partitions `assignor` divides.
- `fetcher` reads messages. `log_position` notices when a partition's log is no longer the same,
  and `clock` keeps the partition's time.
- `state_topic` reads and writes the compacted topic that holds the pipeline's state.
- `commits` reads the group's offsets, and `legacy_offsets` takes over from gpustream 0.1.0.
"""
