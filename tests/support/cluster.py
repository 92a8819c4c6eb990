"""Three of Apache Kafka's brokers, with a controller of their own so that any may be stopped."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from confluent_kafka.admin import AdminClient

from tests.support.broker import KafkaClient, format_storage, java_command
from tests.support.servers import Server
from tests.support.waiting import eventually


class _Node(Server):
    def __init__(self, folder, number, controller=None):
        super().__init__(folder)
        folder.mkdir()
        self.address = f"127.0.0.1:{self.port}"
        role, listener = ("broker", "PLAINTEXT") if controller else ("controller", "CONTROLLER")
        (folder / "server.properties").write_text(f"""
            process.roles={role}
            node.id={number}
            controller.quorum.voters=0@{(controller or self).address}
            controller.listener.names=CONTROLLER
            listeners={listener}://{self.address}
            listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
            log.dirs={folder}/data
            log.cleaner.dedupe.buffer.size=2097152
            log.retention.check.interval.ms=1000
            log.initial.task.delay.ms=1000
            # By default, a kill within a minute of a deletion brings the deleted messages back.
            log.flush.start.offset.checkpoint.interval.ms=200
            auto.create.topics.enable=false
            offsets.topic.replication.factor=3
            offsets.topic.num.partitions=3
            group.initial.rebalance.delay.ms=0
            broker.session.timeout.ms=6000
            broker.heartbeat.interval.ms=500
            replica.lag.time.max.ms=6000
        """)

    def command(self):
        return [*java_command(), "kafka.Kafka", "server.properties"]

    def answers(self):
        socket.create_connection(("127.0.0.1", self.port), timeout=5).close()
        return True


class KafkaCluster(ExitStack, KafkaClient):
    # With two replicas, a partition can be left with no leader while one broker still runs.
    replicas = 2

    def __init__(self, folder):
        super().__init__()
        self._controller = _Node(folder / "controller", 0)
        self.brokers = {n: _Node(folder / f"broker{n}", n, self._controller) for n in (1, 2, 3)}
        self.address = ",".join(broker.address for broker in self.brokers.values())

    def __enter__(self):
        nodes = [self._controller, *self.brokers.values()]
        for node in nodes:
            self.callback(node.stop)
        try:
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda node: (format_storage(node.folder), node.start()), nodes))
            admin = AdminClient(self.settings)
            eventually(lambda: len(admin.list_topics(timeout=60).brokers) == 3)
        except BaseException:
            self.close()
            raise
        return self

    def wait_until_in_sync(self):
        def is_in_sync():
            cluster = AdminClient(self.settings).list_topics(timeout=60)
            partitions = [p for topic in cluster.topics.values() for p in topic.partitions.values()]
            is_whole = all(
                each.leader >= 0 and len(each.isrs) == len(each.replicas) for each in partitions
            )
            return is_whole and len(cluster.brokers) == 3

        eventually(is_in_sync, patience=120)
