"""Runs `gpustream server`, which keeps the state and the history of a whole cluster.

The server is the `server` source of an ordinary pipeline. That pipeline's sinks are its pagers, and
have the same queues and retries as on a node.

    agents' `server` sinks -> web/api --+
                                        +-> intake -> Cluster -> outlets -> outbox -> the sinks
    a Kafka topic -> kafka_reader ------+                |
                                                         +-> store/ (cluster.db) -> pages, commands

**The present is in memory, and the past is in SQLite.** `Cluster` holds the hosts, the firing
alerts and the silences. It changes them on the event loop, one record at a time, and never waits.
Each change that must outlast the process is also handed to `Database.write`, and a thread commits
those in the same order.

**Nothing is acknowledged before it is on disk.** An agent gets its answer after the commit. A
Kafka position is in the same transaction as the records before it. A record that comes twice
changes nothing, so after a kill the senders simply repeat what was not acknowledged.

**Pages go through an outbox.** A page is committed together with the note that its alerts have been
paged for. Only then does it go to its sink's queue, which is saved together with the page's number.
So a kill at any point neither loses a page nor queues it twice.

**A heartbeat is missed only while the server is listening.** `liveness` goes by the time up to
which a channel is known to have been read, so an outage of the brokers or of the server itself
raises no `host_silent`.

| Module | Job |
|---|---|
| `service` | Builds the parts, and runs their tasks |
| `intake`, `kafka_reader`, `demo` | Bring records in |
| `cluster`, `hosts`, `readings`, `liveness` | Know the present |
| `job_watch/` | Compares the nodes of a job, to find why it has stalled or is slow |
| `outlets`, `grouping`, `outbox` | Decide what each sink is sent, and when |
| `store/` | Writes and queries `cluster.db` |
| `operations` | Makes the changes that agents, commands and pages ask for |
| `reports`, `changes` | Answer their questions, and say when to ask again |
| `web/` | Serves the JSON routes and the pages |
"""
