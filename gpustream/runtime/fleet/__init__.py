"""Runs a pipeline behind Kafka, as one of several copies that share a topic's partitions.

A copy keeps nothing on its own disk. As in Kafka Streams, its state is in a compacted topic, and
follows each partition to its next owner.

**Tasks.** A *task* reads one partition for some of the sinks. It has its own offset, its own
instances of the transforms, and its own list of firing alerts. Usually a partition has one task,
which serves every sink. When a sink's queue stays full, that sink is *split off* into a copy of the
task, which waits while the other goes on. It later reads its backlog from Kafka, and is *merged*
back once both are at the same offset. The task that is furthest ahead is the *lead*, and commands
show what that one knows.

**Checkpoints.** Every few seconds a task encodes its state, one message for each host that has
changed. Once a sink has taken all that came before, those messages and the task's position are
written under that sink's name. Only then is an offset committed. A new owner restores each sink
from its own checkpoint, so it repeats a few seconds of records at worst, and loses none.

**Notes.** Reading the same messages again gives the same alerts, except for those that depend on
the clock or on an operator. So each firing and each `clear` is also written to the state topic as a
*note*, for which the alert waits up to a second. A task that passes the note's offset without
having fired that alert adopts it, and will therefore resolve it. The next checkpoint replaces the
note.

**Moves.** When partitions are added, hosts move among them. Once such a host has fallen silent in
its old partition, or at once if the topic has been created again, its state is sent to the new one
as an *arrival*.

| Module | Job |
|---|---|
| `copy` | Is what the rest of the runtime sees |
| `share`, `share_status`, `owned`, `own_notes` | Run one source's share of the partitions |
| `freezes` | Holds the sinks back after a freeze |
| `starting`, `first_task`, `saved_sinks`, `warm_up` | Take a partition over |
| `reading`, `saving`, `state_reading` | Fetch messages, and write and read the state |
| `partition`, `merging`, `sink_progress`, `log_breaks` | Split, merge and checkpoint its tasks |
| `notes`, `pending_notes` | Write the notes, and act on each at its offset |
| `task`, `task_pipeline`, `hosts`, `relayed_alerts` | Turn messages into each sink's records |
| `moves` | Carry a host's state to another partition |
| `task_state`, `saved_forms`, `saved_partition` | Encode a task, and know what is stored |
"""
