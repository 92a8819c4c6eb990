"""Reads agents' records from Kafka, as one member of a consumer group.

- `source` connects to the brokers, and is what the runtime sees.
- `member` follows the group's rebalances, and fetches messages.
- `reader` turns one partition's messages into batches, and `clock` keeps that partition's time.
- `offsets` commits what the sinks have taken, with a `handover` note for the next owner.
"""
