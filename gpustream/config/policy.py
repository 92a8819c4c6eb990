"""Holds the settings that differ among a node's pipeline, a replay, a fleet's and the server's.

An agent on a node holds the only copy of its records, so it saves them and its state. A pipeline
with a `kafka` source can read everything again, and its partitions move among consumers, so it
keeps its state in Kafka. The runtime reads these settings, so that each difference has a name.
"""

from typing import Literal, NamedTuple


class RunPolicy(NamedTuple):
    watches_this_node: bool
    """The pipeline speaks for the machine that it runs on, so it checks that machine's GPUs."""
    saves_state: bool
    """The transforms' state and the firing alerts are saved in any state folder."""
    rereads_input: bool
    """Records that no sink has taken will be read again. They are never dropped from a full
    queue, and they are not lost if the run ends first."""
    waits_for_sources: bool
    """The run goes on while every source is down, unless one of them is `required`."""
    default_buffer: Literal["memory"] | None
    """This is a sink's `buffer.type` if the file gives none. With None, it depends on the sink."""
    sources_wait_for_sinks: bool
    """Every source waits while a queue is full. Samples then never pile up, so a queue in memory is
    small, and holds them without packing them."""


NODE_POLICY = RunPolicy(
    watches_this_node=True,
    saves_state=True,
    rereads_input=False,
    waits_for_sources=False,
    default_buffer=None,
    sources_wait_for_sinks=False,
)

REPLAY_POLICY = NODE_POLICY._replace(sources_wait_for_sinks=True)

SERVER_POLICY = NODE_POLICY._replace(watches_this_node=False)

FLEET_POLICY = RunPolicy(
    watches_this_node=False,
    saves_state=False,
    rereads_input=True,
    waits_for_sources=True,
    default_buffer="memory",
    sources_wait_for_sinks=True,
)
