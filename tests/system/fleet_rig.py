"""Real agents and copies around three brokers, with handles on all that can go wrong."""

import json
import shutil
import signal
from contextlib import ExitStack

from gpustream.cli.client import Client
from gpustream.errors import GpustreamError
from tests.support.agent import Agent, write_pipeline
from tests.support.cluster import KafkaCluster
from tests.support.guide_consumer import Table
from tests.support.receiver import Receiver
from tests.support.servers import Influxd
from tests.support.waiting import eventually

TOPIC, DATABASE = "gpu.telemetry", "chaos"
HOSTS = ("n1", "n2", "n3", "n4")
PARTITIONS = 3
RULES = [
    {"name": "silent", "absent": "8s", "severity": "critical"},
    {"name": "logged", "event": "xid", "until": "quiet", "quiet": "6s"},
]


class Program:
    """An agent or a copy, which can be started again. It keeps the output of every run."""

    def __init__(self, folder, **pipeline):
        folder.mkdir()
        self.folder, self.socket, self.runs = folder, folder / "sock", []
        self._pipeline = write_pipeline(
            folder, socket=self.socket, heartbeat_interval="1s", **pipeline
        )
        self.process = None

    def start(self):
        (output := self.folder / f"run{len(self.runs)}").mkdir()
        self.runs.append(
            Agent(output / "output", command=("run", self._pipeline, "--log-level=debug"))
        )
        self.process = self.runs[-1].process

    def end(self, number):
        process, self.process = self.process, None
        assert process.poll() is None, self.runs[-1].log
        assert self.runs[-1].stop(number) == (-number if number == signal.SIGKILL else 0), (
            self.runs[-1].log
        )

    def ask(self, route, body=None):
        """Return the program's answer, or None while it is starting."""
        assert self.process.poll() is None, self.runs[-1].log
        try:
            return Client(self.socket).ask(route, body)
        except GpustreamError:
            return None


class FleetRig(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def set_up(self):
        for name in ("kafka", "influxdb"):
            (self.folder / name).mkdir()
        self.kafka = self.enter_context(KafkaCluster(self.folder / "kafka"))
        self.influxdb = self.enter_context(Influxd(self.folder / "influxdb"))
        self.pager = self.enter_context(Receiver())
        self.kafka.create_topic(TOPIC, PARTITIONS)
        topic = {"type": "kafka", "brokers": self.kafka.address, "topic": TOPIC}
        self.agents = {host: self._agent(host, topic) for host in HOSTS}
        self.copies = [self._copy(number, topic) for number in (1, 2)]
        for program in (*self.agents.values(), *self.copies):
            program.start()
            self.callback(lambda each=program: each.process and each.process.kill())
        self.table = self.enter_context(Table().follow(self.kafka.address, TOPIC))
        self.wait_until_agreed()

    def reinstall(self, host):
        agent = self.agents[host]
        agent.end(signal.SIGKILL)
        shutil.rmtree(agent.folder / "state")
        (agent.folder / "kern.log").write_text("")
        agent.start()

    def firing(self, programs):
        """Return the alerts that these list, or None if any of them cannot be sure."""
        answers = [program.ask("/v1/alerts") for program in programs]
        if not all(answer and not answer["blind"] for answer in answers):
            return None
        return {each["values"]["alert_id"]: each for answer in answers for each in answer["alerts"]}

    def paged(self):
        """Return the ids of the alerts whose last word to the pager was a firing."""
        states = {
            each["values"]["alert_id"]: each["values"]["state"] for each in list(self.pager.bodies)
        }
        return {alert_id for alert_id, state in states.items() if state == "firing"}

    def wait_until_agreed(self, *tables):
        """Wait until the copies, the pager and the consumers' tables all match the agents."""
        differences = {}

        def is_agreed():
            of_agents, of_copies = self.firing(self.agents.values()), self.firing(self.copies)
            if of_agents is None or of_copies is None:
                programs = (*self.agents.values(), *self.copies)
                differences["blind"] = [
                    (each.ask("/v1/alerts") or {}).get("blind") for each in programs
                ]
                return False
            raised = {
                i: each
                for i, each in of_copies.items()
                if each["values"]["origin"].startswith("fleet:")
            }
            true = of_agents.keys() | raised.keys()
            views = {"copies": of_copies.keys(), "pager": self.paged()}
            views |= {f"table {n}": table.ids() for n, table in enumerate((self.table, *tables))}
            differences.clear()
            differences.update(
                {name: (true - ids, ids - true) for name, ids in views.items() if ids != true}
            )
            # Every host is alive now, so the copies' own rules must have come to rest.
            if passing := [
                each["tags"] for each in raised.values() if each["tags"]["rule"] != "records_lost"
            ]:
                differences["still raised"] = passing
            return not differences and (true, of_agents)

        try:
            return eventually(is_agreed, patience=150)
        except AssertionError as error:
            (self.folder / "pages.json").write_text(json.dumps(self.pager.bodies))
            # The folder is usually deleted, and a failure may be hard to repeat.
            pages = "\n".join(
                json.dumps(each)
                for each in self.pager.bodies
                if each["values"]["alert_id"] in str(differences)
            )
            raise AssertionError(
                f"{error}\nmissing and extra: {differences}\ntheir pages:\n{pages}"
            ) from None

    def samples_in_kafka(self):
        records = (json.loads(message.value()) for message in self.kafka.messages(TOPIC))
        return {
            (r["tags"]["host"], r["tags"]["id"], r["time_us"])
            for r in records
            if r["kind"] == "sample"
        }

    def samples_in_influxdb(self):
        rows = self.influxdb.query("SELECT host, id, up FROM gpu", DATABASE)
        return {(row["host"], row["id"], row["time"]) for row in rows}

    def _agent(self, host, topic):
        gpus = {"type": "simulated", "count": 2, "interval": "500ms"}
        agent = Program(
            self.folder / host,
            name="agent",
            host=host,
            state_dir="state",
            sources=[gpus, {"type": "kernel_log", "path": "kern.log", "from": "start"}],
            transforms=[{"type": "health"}],
            sinks=[topic | {"timeout": "5s"}, {"type": "stdout", "records": "alert"}],
        )
        (agent.folder / "kern.log").touch()
        return agent

    def _copy(self, number, topic):
        store = {
            "type": "influxdb",
            "url": self.influxdb.url,
            "database": DATABASE,
            "timeout": "3s",
        }
        return Program(
            self.folder / f"copy{number}",
            host=f"copy{number}",
            sources=[topic | {"group": "chaos"}],
            transforms=[{"type": "rate"}, {"type": "threshold", "rules": RULES}],
            # The store's queue is so small that a short outage splits it off from the others.
            sinks=[
                store | {"buffer": {"max_size": "32KiB"}},
                {"type": "webhook", "url": self.pager.url},
                topic,
            ],
        )
