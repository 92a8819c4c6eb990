"""Keeps a pipeline that writes to a topic which it also reads from repeating itself for ever.

Such a sink is how a fleet's copies publish the alerts that they raise. It must send nothing else,
since everything else came from that topic.
"""

from collections.abc import Collection

from gpustream.net import kafka
from gpustream.records import Kind, Record, is_from


class LoopGuard:
    """This knows which kinds of record one sink would write back to where they came from."""

    def __init__(
        self,
        cluster: kafka.ClusterOptions,
        topics: dict[Kind, str],
        sources: Collection[kafka.SourceOfPipeline],
    ) -> None:
        self._cluster, self._topics = cluster, topics
        self._origins = [source.origin for source in sources]
        self.looping: set[Kind] = set()
        """These kinds are known to go to a topic that the pipeline reads."""
        self._undecided = []
        """These sources have a topic of the sink's name, perhaps on another cluster."""
        for source in sources:
            if set(source.cluster.brokers) & set(cluster.brokers):
                self.looping |= self._kinds_read_by(source)
            elif self._kinds_read_by(source):
                self._undecided.append(source)

    async def compare_clusters(self) -> None:
        """Ask the brokers whether the sources with other addresses are on the sink's cluster."""
        while self._undecided:
            source = self._undecided[-1]
            if await _cluster_id(source.cluster) == await _cluster_id(self._cluster):
                self.looping |= self._kinds_read_by(source)
            self._undecided.pop()

    def choose(self, records: list[Record]) -> list[Record]:
        """Return the records that may be written, as far as is known so far."""
        if not (looping := self.looping):
            return records
        return [each for each in records if each.kind not in looping or self._is_new(each)]

    def _is_new(self, record: Record) -> bool:
        return record.kind != "sample" and any(is_from(record, each) for each in self._origins)

    def _kinds_read_by(self, source: kafka.SourceOfPipeline) -> set[Kind]:
        return {kind for kind, topic in self._topics.items() if topic in source.topics}


async def _cluster_id(cluster: kafka.ClusterOptions) -> object:
    async with kafka.admin_client(cluster) as admin:
        return (await admin.describe_cluster())["cluster_id"]
