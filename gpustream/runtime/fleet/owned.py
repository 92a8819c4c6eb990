"""Holds the partitions that one `kafka` source owns, which outlast the source's connections."""

from collections.abc import Collection

from gpustream.alerts.record import resolution
from gpustream.node import now_us
from gpustream.records import Value
from gpustream.runtime.fleet.context import Context
from gpustream.runtime.fleet.partition import Partition
from gpustream.wakeup import Signal


class OwnedPartitions:
    """This is what the loops that start, read and save partitions have in common."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.assigned: set[int] = set()
        """The group has given these numbers to this copy. Some may not have been started yet."""
        self.assignments = 0
        """This counts the assignments, so that work for an outdated one can be dropped."""
        self.started: dict[int, Partition] = {}
        self.can_save = True
        """This is false while the brokers refuse the state topic."""
        self.changed = Signal()
        """This is notified when partitions are assigned or started."""

    def confirmed(self) -> list[Partition]:
        """Return the partitions that may be read, for as long as the assignment holds."""
        return [partition for partition in self.started.values() if partition.is_confirmed]

    def waiting(self) -> set[int]:
        """Return the assigned numbers that are not being read yet."""
        return self.assigned - {partition.number for partition in self.confirmed()}

    def sink_types(self) -> dict[str, str]:
        """Return the name of each sink's class, by the sink's name."""
        return {sink.name: type(sink.sink).__name__ for sink in self.context.pipeline.sinks.running}

    def assign(self, numbers: set[int]) -> None:
        """Take in the group's new assignment."""
        self.assigned = numbers
        self.assignments += 1
        self.drop(self.started.keys() - numbers)
        for partition in self.started.values():
            partition.is_confirmed = False
        self.changed.notify()

    def drop(self, numbers: Collection[int]) -> None:
        """Forget partitions that have gone to another copy."""
        if not (partitions := [self.started.pop(number) for number in list(numbers)]):
            return
        tasks = [task for partition in partitions for task in partition.tasks]
        hosts = {host for task in tasks for host in task.hosts.by_name}
        # The next owner reads the unsent records again. Sent from here too, they would arrive after
        # its newer ones. A host that another partition has too keeps them, as that one's checkpoint
        # would otherwise seem safe.
        queued = {host for partition in partitions for host in partition.queued_hosts()}
        self.context.pipeline.sinks.withdraw(queued - self.context.queued_hosts())
        if not self.can_save:
            how = "another copy has taken over its host, and this copy could not save the alert"
            for task in tasks:
                for alert in filter(task.pipeline.is_own, task.pipeline.log.firing()):
                    task.pipeline.resolve(resolution(alert, now_us(), "removed", how))
        alerts = (alert for task in tasks for alert in task.pipeline.log.firing())
        self.forget_in_views(hosts, {alert.values["alert_id"] for alert in alerts})

    def forget_in_views(self, hosts: Collection[str], alert_ids: Collection[Value]) -> None:
        """Remove hosts and alerts from the views, except for what another task still has."""
        staying = self._hosts().intersection(hosts)
        self.context.pipeline.sinks.forget(set(hosts) - staying, alert_ids)
        if staying:
            for partition in self.started.values():
                for task in partition.tasks:
                    task.pipeline.show(staying)

    def _hosts(self) -> set[str]:
        tasks = (task for partition in self.started.values() for task in partition.tasks)
        return {host for task in tasks for host in task.hosts.by_name}
