"""`python -m tests.system.fleet_chaos`: seeded faults around three brokers, and then the audit."""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil

from tests.support.broker import cut_tail
from tests.support.guide_consumer import Table
from tests.support.logs import append, xid
from tests.support.waiting import eventually
from tests.system.fleet_rig import HOSTS, PARTITIONS, TOPIC, FleetRig

_MOST_PARTITIONS = 8

_REJOIN_SECONDS = 25


class Faults:
    """Each fault is over when its method returns, though its effects need not be."""

    KINDS = (
        *("kill_broker", "freeze_broker", "kill_copy", "freeze_copy", "restart_copy"),
        *("leaderless_partition", "add_partitions", "new_topic", "cut_tail", "retention"),
        *("store_down", "silent_host", "reinstall_host"),
    )

    def __init__(self, rig, dice, measuring_seconds):
        self.rig, self.dice, self._measuring_seconds = rig, dice, measuring_seconds
        self.kept_by_kafka = set()
        """Kafka had these samples, and the copies had the chance to read them."""
        self.cpu_shares = []
        """These are the shares of a core that programs took while a partition had no leader."""

    def inject(self, kind):
        self._change_alerts()
        getattr(self, kind)()
        self._change_alerts()
        self._pause(0, 2)

    def kill_broker(self):
        self.rig.kafka.wait_until_in_sync()
        (broker := self.dice.choice(list(self.rig.kafka.brokers.values()))).stop()
        self._pause(1, 12)
        broker.start()

    def freeze_broker(self):
        self.rig.kafka.wait_until_in_sync()
        (broker := self.dice.choice(list(self.rig.kafka.brokers.values()))).freeze()
        self._pause(2, 15)
        broker.thaw()

    def kill_copy(self):
        time.sleep(self.dice.choice([0, 0.1, 0.3, 1]))  # Often an alert is on its way.
        (copy := self.dice.choice(self.rig.copies)).end(signal.SIGKILL)
        self._pause(0, 12)
        self._start(copy)

    def freeze_copy(self):
        (copy := self.dice.choice(self.rig.copies)).process.send_signal(signal.SIGSTOP)
        self._pause(12, 16)
        copy.process.send_signal(signal.SIGCONT)

    def restart_copy(self):
        (copy := self.dice.choice(self.rig.copies)).end(signal.SIGTERM)
        self._pause(0, 3)
        self._start(copy)

    def leaderless_partition(self):
        """The other partitions go on being read, even by a copy that starts meanwhile."""
        rig = self.rig
        number, replicas = self._stop_replicas_of_a_partition()
        rig.copies[0].end(signal.SIGTERM)
        self._start(rig.copies[0])

        def names_it():
            blind = [(copy.ask("/v1/alerts") or {}).get("blind") for copy in rig.copies]
            return "no leader" in str(blind) and "rebalancing" not in str(blind)

        eventually(names_it, patience=120)
        assert rig.kafka.partitions(TOPIC)[number].leader < 0
        self._measure_cpu()
        for broker in replicas:
            broker.start()

    def add_partitions(self):
        kafka = self.rig.kafka
        kafka.wait_until_in_sync()
        if (count := len(kafka.partitions(TOPIC))) < _MOST_PARTITIONS:
            kafka.add_partitions(TOPIC, count + self.dice.randint(1, 2))
            # An agent would notice within a minute, and a new connection does so at once.
            for host in self.dice.sample(HOSTS, 3):
                self.rig.agents[host].end(signal.SIGTERM)
                self._start(self.rig.agents[host])

    def new_topic(self):
        self._let_the_store_catch_up()
        self.rig.kafka.delete_topic(TOPIC)
        self._pause(0, 4)
        self.rig.kafka.create_topic(TOPIC, self.dice.randint(PARTITIONS - 1, PARTITIONS + 1))
        # A copy has nowhere to note an alert that it raises without its topic. Killing it before
        # it is back would leave that alert firing, as docs/reference/fleet.md says.
        time.sleep(_REJOIN_SECONDS)

    def cut_tail(self):
        self._let_the_store_catch_up()
        number, replicas = self._stop_replicas_of_a_partition()
        batches = self.dice.randint(3, 12)
        for broker in replicas:
            cut_tail(broker.folder / f"data/{TOPIC}-{number}", batches)
        for broker in replicas:
            broker.start()

    def retention(self):
        """Messages are deleted while no copy is running, so some are never read."""
        rig = self.rig
        self._let_the_store_catch_up()
        for copy in rig.copies:
            copy.end(signal.SIGTERM)
        self._pause(2, 3)
        rig.kafka.delete_records(TOPIC)
        for copy in rig.copies:
            self._start(copy)

    def store_down(self):
        """A page gets through meanwhile, and the store's backlog outlasts a hand-over."""
        rig = self.rig
        rig.kafka.wait_until_in_sync()
        rig.influxdb.stop()
        self._pause(4, 8)
        self._log_a_fault(code := self.dice.randrange(1000, 10**6))
        eventually(
            lambda: any(each["tags"].get("code") == str(code) for each in rig.pager.bodies), 120
        )
        self.dice.choice([self.restart_copy, self.kill_copy])()
        rig.influxdb.start()

    def silent_host(self):
        (agent := self.rig.agents[self.dice.choice(HOSTS)]).end(signal.SIGKILL)
        self._pause(9, 14)
        self._start(agent)

    def reinstall_host(self):
        self.rig.reinstall(host := self.dice.choice(HOSTS))
        eventually(lambda: self.rig.agents[host].ask("/v1/alerts"))

    def _stop_replicas_of_a_partition(self):
        kafka = self.rig.kafka
        kafka.wait_until_in_sync()
        number = self.dice.choice(
            sorted({each.partition() for each in kafka.messages(TOPIC)} or {0})
        )
        replicas = [kafka.brokers[each] for each in kafka.partitions(TOPIC)[number].replicas]
        for broker in replicas:
            broker.stop()
        return number, replicas

    def _let_the_store_catch_up(self):
        """Note what Kafka has before a fault destroys it, and wait until the store has that too."""
        self.rig.kafka.wait_until_in_sync()
        self.kept_by_kafka |= self.rig.samples_in_kafka()
        wait_for_samples(self.rig, self.kept_by_kafka)

    def _measure_cpu(self):
        time.sleep(self._measuring_seconds / 2)
        programs = [*self.rig.agents.values(), *self.rig.copies]
        processes = [psutil.Process(program.process.pid) for program in programs]
        before = [sum(process.cpu_times()[:2]) for process in processes]
        time.sleep(self._measuring_seconds)
        for program, process, seconds in zip(programs, processes, before, strict=True):
            share = (sum(process.cpu_times()[:2]) - seconds) / max(self._measuring_seconds, 1)
            self.cpu_shares.append((share, program.folder.name))

    def _change_alerts(self):
        """Make an alert fire on one host, and now and then end those of another."""
        self._log_a_fault(self.dice.randrange(1000, 10**6))
        agent = self.rig.agents[self.dice.choice(HOSTS)]
        if self.dice.random() < 0.5 and (answer := agent.process and agent.ask("/v1/alerts")):
            agent.ask(
                "/v1/clear",
                {"alert_ids": [each["values"]["alert_id"] for each in answer["alerts"]]},
            )

    def _log_a_fault(self, code):
        """Each code is unknown, and so has an alert of its own."""
        append(self.rig.agents[self.dice.choice(HOSTS)].folder / "kern.log", xid(code))

    def _pause(self, least, most):
        time.sleep((seconds := self.dice.uniform(least, most)) / 2)
        if seconds > 2:
            self._change_alerts()
        time.sleep(seconds / 2)

    @staticmethod
    def _start(program):
        program.start()
        eventually(lambda: program.ask("/v1/alerts"))


def wait_for_samples(rig, wanted):
    try:
        eventually(lambda: time.sleep(1) or wanted <= rig.samples_in_influxdb(), patience=150)
    except AssertionError:
        missing = sorted(wanted - rig.samples_in_influxdb())
        raise AssertionError(
            f"{len(missing)} samples are missing: {missing[:3]} to {missing[-3:]}"
        ) from None


def run(folder, kinds, seed, say=print, measuring_seconds=0):
    """Inject faults of these kinds in turn, audit what arrived, and return the faults."""
    with FleetRig(folder) as rig:
        rig.set_up()
        faults, started = Faults(rig, random.Random(seed), measuring_seconds), time.monotonic()
        for number, kind in enumerate(kinds, start=1):
            say(f"{time.monotonic() - started:5.0f} s  {number:3}  {kind}")
            faults.inject(kind)
        rig.kafka.wait_until_in_sync()
        audit(rig, faults, say)
        return faults


def audit(rig, faults, say):
    with Table().follow(rig.kafka.address, TOPIC) as late:
        firing, of_agents = rig.wait_until_agreed(late)
        eventually(lambda: late.nodes.keys() == set(HOSTS))
    say(
        f"the agents list {len(of_agents)} alerts, and the copies {len(firing) - len(of_agents)} "
        "more; the pager, a consumer that ran throughout and one that began at the end agree"
    )
    wanted = faults.kept_by_kafka | rig.samples_in_kafka()
    wait_for_samples(rig, wanted)
    say(f"InfluxDB has all {len(wanted):,} samples that Kafka kept")
    _audit_resolutions(list(rig.pager.bodies), say)
    for program in (*rig.agents.values(), *rig.copies):
        program.end(signal.SIGTERM)


def _audit_resolutions(pages, say):
    """No alert was resolved in two ways. A page that is repeated says the same again."""
    reasons, rules = defaultdict(set), {}
    for page in pages:
        rules[alert_id := page["values"]["alert_id"]] = page["tags"]["rule"]
        if page["values"]["state"] == "resolved":
            reasons[alert_id].add(page["values"]["reason"])
    twice = {alert_id for alert_id, each in reasons.items() if len(each) > 1}
    assert not twice, [page for page in pages if page["values"]["alert_id"] in twice]
    repeats = len(pages) - len(
        {(page["values"]["alert_id"], page["values"]["state"]) for page in pages}
    )
    say(
        f"the pager had {len(rules)} alerts, {dict(Counter(rules.values()))}, and {repeats} repeats"
    )
    say(f"{len(reasons)} were resolved: {dict(Counter(reason for [reason] in reasons.values()))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each has every kind of fault")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder in which the programs' logs are left")
    arguments = parser.parse_args()
    shuffler = random.Random(arguments.seed)
    order = [
        k for _ in range(arguments.rounds) for k in shuffler.sample(Faults.KINDS, len(Faults.KINDS))
    ]
    with tempfile.TemporaryDirectory() as scratch:
        place = Path(tempfile.mkdtemp(dir=arguments.keep) if arguments.keep else scratch)
        done = run(place, order, arguments.seed, lambda line: print(line, flush=True), 10)
    share, name = max(done.cpu_shares)
    print(
        f"while a partition had no leader, the busiest program was {name}, at {share:.1%} of a core"
    )
    assert share < 0.05
