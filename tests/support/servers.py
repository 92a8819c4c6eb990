"""Real servers on free loopback ports."""

import contextlib
import itertools
import json
import os
import secrets
import signal
import socket
import ssl
import subprocess
import urllib.parse
import urllib.request
import uuid

from tests.support import prerequisites
from tests.support.waiting import eventually

# Linux takes the ports of outgoing connections from 32768 on, so one of those could take a port
# from that range before its server has bound it.
_PORTS = range(12_000, 32_000)


def _own_ports():
    """Return this worker's share of the ports, from a random one on, in case two runs overlap."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = _PORTS[worker :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))]
    first = secrets.randbelow(len(ports))
    return itertools.cycle([*ports[first:], *ports[:first]])


_next_ports = _own_ports()


def free_port():
    """Return a port that nothing has bound, and that no other test has been given lately."""
    for port in itertools.islice(_next_ports, len(_PORTS)):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


def unique_name():
    return "t" + uuid.uuid4().hex[:12]


def fetch(url, data=None, headers=None, ca=None):
    secure = (
        [urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca))] if ca else []
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), *secure)
    with opener.open(urllib.request.Request(url, data, headers or {}), timeout=30) as response:
        return response.read()


def rows_of(answer):
    """An InfluxQL answer as dicts without their nulls."""
    [result] = json.loads(answer)["results"]
    assert "error" not in result or "database not found" in result["error"], result
    return [
        {key: value for key, value in zip(series["columns"], row, strict=True) if value is not None}
        for series in result.get("series", ())
        for row in series.get("values", ())
    ]


class Server:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def start(self):
        log = self.folder / "server.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                self.command(), cwd=self.folder, stdout=output, stderr=output
            )

        def ready():
            assert self._process.poll() is None, log.read_text()[-3000:]
            try:
                return self.answers()
            except OSError:
                return False

        eventually(ready, patience=120)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)


class Influxd(Server):
    """InfluxDB 1.x."""

    def __init__(self, folder, http_settings="", ca=None):
        super().__init__(folder)
        self._http_settings = http_settings
        self._ca = ca
        self.credentials = {}
        if ca:
            self.url = self.url.replace("http", "https")

    def command(self):
        (self.folder / "influxdb.conf").write_text(f"""
            reporting-disabled = true
            reporting-enabled = false
            bind-address = "127.0.0.1:{free_port()}"
            [meta]
            dir = "{self.folder}/meta"
            [data]
            dir = "{self.folder}/data"
            wal-dir = "{self.folder}/wal"
            [monitor]
            store-enabled = false
            [http]
            bind-address = "127.0.0.1:{self.port}"
            log-enabled = false
            {self._http_settings}
        """)
        return [prerequisites.program("influxd"), "-config", "influxdb.conf"]

    def answers(self):
        return fetch(self.url + "/ping", ca=self._ca) == b""

    def query(self, statement, database=""):
        form = {"q": statement, "db": database, "epoch": "u", **self.credentials}
        url = f"{self.url}/query?{urllib.parse.urlencode(form)}"
        return rows_of(fetch(url, b"", ca=self._ca))


class VictoriaMetrics(Server):
    """Takes writes on InfluxDB 2's path."""

    def command(self):
        return [
            prerequisites.program("victoria-metrics"),
            f"-httpListenAddr=127.0.0.1:{self.port}",
            f"-storageDataPath={self.folder}/data",
            "-retentionPeriod=100y",
            "-search.disableCache",
        ]

    def answers(self):
        return fetch(self.url + "/health") == b"OK"

    def export(self, selector):
        fetch(self.url + "/internal/force_flush")
        query = urllib.parse.urlencode({"match[]": selector, "start": 1})
        return [
            json.loads(line) for line in fetch(f"{self.url}/api/v1/export?{query}").splitlines()
        ]


class Alertmanager(Server):
    """It notifies `receiver_url` of each alert at once, and remembers nothing over a restart."""

    def __init__(self, folder, receiver_url):
        super().__init__(folder)
        route = {"receiver": "r", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"}
        receivers = [{"name": "r", "webhook_configs": [{"url": receiver_url}]}]
        (folder / "alertmanager.yml").write_text(
            json.dumps({"route": route, "receivers": receivers})
        )

    def command(self):
        program, usr = prerequisites.alertmanager()
        if usr and not (self.folder / "usr").exists():
            (self.folder / "usr").symlink_to(usr)
        return [
            program,
            "--config.file=alertmanager.yml",
            f"--storage.path={self.folder}/data",
            f"--web.listen-address=127.0.0.1:{self.port}",
            "--cluster.listen-address=",
        ]

    def answers(self):
        return fetch(self.url + "/-/ready") == b"OK"

    def alerts(self):
        return json.loads(fetch(self.url + "/api/v2/alerts"))


class Prometheus(Server):
    """It scrapes each of `jobs`, a mapping from name to settings, five times a second."""

    def __init__(self, folder, jobs, *flags):
        super().__init__(folder)
        self._flags = flags
        scrapes = [{"job_name": name} | settings for name, settings in jobs.items()]
        config = {"global": {"scrape_interval": "200ms"}, "scrape_configs": scrapes}
        (folder / "prometheus.yml").write_text(json.dumps(config))

    def command(self):
        return [
            prerequisites.program("prometheus"),
            "--config.file=prometheus.yml",
            f"--storage.tsdb.path={self.folder}/data",
            f"--web.listen-address=127.0.0.1:{self.port}",
            *self._flags,
        ]

    def answers(self):
        return b"Ready" in fetch(self.url + "/-/ready")

    def query(self, expression):
        """Each series' labels and value."""
        url = f"{self.url}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        found = json.loads(fetch(url))["data"]["result"]
        return [(one["metric"], float(one["value"][1])) for one in found]
