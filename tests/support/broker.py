"""Apache Kafka's own broker, single-node KRaft, read back through librdkafka."""

import os
import socket
import subprocess

import trustme
from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, Consumer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic
from cryptography.hazmat.primitives import serialization

from tests.support import prerequisites
from tests.support.servers import Server, free_port, unique_name
from tests.support.waiting import eventually

USER, PASSWORD = "agent", "s3cret-word"
_LISTENERS = {
    "PLAIN": "PLAINTEXT",
    "PROXIED": "PLAINTEXT",
    "TLS": "SSL",
    "MUTUAL": "SSL",
    "SASL": "SASL_PLAINTEXT",
    "SASLTLS": "SASL_SSL",
}


def java_command():
    return [
        *(prerequisites.java(), "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"),
        *("-cp", f"{prerequisites.kafka_jars()}/*"),
    ]


def format_storage(folder, *options):
    tool = ["kafka.tools.StorageTool", "format", "-t", "gpustreamTestCluster0A"]
    command = [*java_command(), *tool, "-c", "server.properties", *options]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


class KafkaClient:
    """What an operator can do to the cluster at `self.address`."""

    replicas = 1

    @property
    def settings(self):
        return {"bootstrap.servers": self.address, "log_level": 0}

    def create_topic(self, name=None, partitions=1, **config):
        name = name or unique_name()
        config = {key.replace("_", "."): str(value) for key, value in config.items()}
        admin = AdminClient(self.settings)
        topic = NewTopic(name, partitions, self.replicas, config=config)
        admin.create_topics([topic])[name].result(60)
        self._wait_for_leaders(name, partitions)
        return name

    def delete_topic(self, name):
        admin = AdminClient(self.settings)
        admin.delete_topics([name])[name].result(60)
        eventually(lambda: name not in admin.list_topics(timeout=60).topics)

    def add_partitions(self, name, total):
        admin = AdminClient(self.settings)
        admin.create_partitions([NewPartitions(name, total)])[name].result(60)
        self._wait_for_leaders(name, total)

    def delete_records(self, name):
        """Delete every message, as retention would."""
        admin = AdminClient(self.settings)
        places = [TopicPartition(name, number, OFFSET_END) for number in self.partitions(name)]
        for answer in admin.delete_records(places).values():
            answer.result(60)

    def partitions(self, name):
        topic = AdminClient(self.settings).list_topics(timeout=60).topics.get(name)
        return topic.partitions if topic else {}

    def messages(self, topic):
        """All that the topic holds now, each partition's in order."""
        settings = {"group.id": "unused", "enable.auto.commit": False, "enable.partition.eof": True}
        consumer = Consumer(self.settings | settings | {"fetch.wait.max.ms": 10})
        try:
            unread = set(consumer.list_topics(topic, timeout=60).topics[topic].partitions)
            consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in unread])
            messages = []
            while unread:
                message = consumer.poll(60)
                if not message.error():
                    messages.append(message)
                elif message.error().name() == "_PARTITION_EOF":
                    unread.discard(message.partition())
            return messages
        finally:
            consumer.close()

    def _wait_for_leaders(self, name, count):
        eventually(
            lambda: sum(each.leader >= 0 for each in self.partitions(name).values()) == count
        )


def cut_tail(log_folder, batches):
    """Remove the last batches from a stopped broker's log, as a power cut would."""
    path = max(log_folder.glob("*.log"))
    data, starts = path.read_bytes(), [0]
    while starts[-1] < len(data):
        starts.append(starts[-1] + 12 + int.from_bytes(data[starts[-1] + 8 : starts[-1] + 12]))
    os.truncate(path, starts[max(0, len(starts) - 1 - batches)])


class KafkaBroker(Server, KafkaClient):
    def __init__(self, folder, advertised_port=None):
        """A proxy at `advertised_port` must pass its connections on to `proxied_port`."""
        super().__init__(folder)
        self._advertised_port = advertised_port
        ports = {name: free_port() for name in _LISTENERS} | {"PLAIN": self.port}
        self.addresses = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        self.proxied_port = ports["PROXIED"]
        self.address = self.addresses["PLAIN"]
        self._make_certificates()
        (folder / "server.properties").write_text(self._properties())
        users = [
            f"--add-scram=SCRAM-SHA-{bits}=[name={USER},password={PASSWORD}]" for bits in (256, 512)
        ]
        format_storage(folder, *users)

    def _make_certificates(self):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.folder / "ca.pem")
        client = authority.issue_cert("agent.example")
        client.cert_chain_pems[0].write_to_path(self.folder / "client.pem")
        client.private_key_pem.write_to_path(self.folder / "client.key")
        server = authority.issue_cert("127.0.0.1")
        key = _as_pkcs8(server.private_key_pem.bytes())
        (self.folder / "server.pem").write_bytes(key + server.cert_chain_pems[0].bytes())

    def _properties(self):
        controller = f"127.0.0.1:{free_port()}"
        listeners = ",".join(f"{name}://{address}" for name, address in self.addresses.items())
        proxy = self._advertised_port or self.proxied_port
        advertised = listeners.replace(f":{self.proxied_port},", f":{proxy},")
        protocols = ",".join(f"{name}:{protocol}" for name, protocol in _LISTENERS.items())
        security = "org.apache.kafka.common.security"
        logins = {
            "plain": f'{security}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";',
            "scram-sha-256": f"{security}.scram.ScramLoginModule required;",
            "scram-sha-512": f"{security}.scram.ScramLoginModule required;",
        }
        jaas = "\n".join(
            f"listener.name.{listener}.{mechanism}.sasl.jaas.config={login}"
            for listener in ("sasl", "sasltls")
            for mechanism, login in logins.items()
        )
        return f"""
            process.roles=broker,controller
            node.id=1
            controller.quorum.voters=1@{controller}
            controller.listener.names=CONTROLLER
            listeners={listeners},CONTROLLER://{controller}
            advertised.listeners={advertised}
            listener.security.protocol.map={protocols},CONTROLLER:PLAINTEXT
            inter.broker.listener.name=PLAIN
            log.dirs={self.folder}/data
            log.cleaner.dedupe.buffer.size=2097152
            auto.create.topics.enable=false
            authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
            allow.everyone.if.no.acl.found=true
            super.users=User:ANONYMOUS
            offsets.topic.replication.factor=1
            offsets.topic.num.partitions=1
            group.initial.rebalance.delay.ms=0
            broker.session.timeout.ms=3000
            broker.heartbeat.interval.ms=500
            ssl.keystore.type=PEM
            ssl.keystore.location={self.folder}/server.pem
            ssl.truststore.type=PEM
            ssl.truststore.location={self.folder}/ca.pem
            listener.name.mutual.ssl.client.auth=required
            sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
            {jaas}
        """

    def command(self):
        return [*java_command(), "kafka.Kafka", "server.properties"]

    def answers(self):
        socket.create_connection(("127.0.0.1", self.port), timeout=5).close()
        return AdminClient(self.settings).list_topics(timeout=60).brokers


def _as_pkcs8(pem):
    key = serialization.load_pem_private_key(pem, None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(*form, serialization.NoEncryption())
