import ctypes
import os
import signal
import sys
import zlib
from contextlib import ExitStack

import pynvml
import pytest
from hypothesis import HealthCheck, settings

from gpustream.timings import Timings
from tests.standins import amdsmi as amdsmi_standin
from tests.standins import dcgm as dcgm_standin
from tests.standins import nvml as nvml_standin
from tests.standins.boards.amd import AmdNode
from tests.standins.boards.nvidia import NvidiaNode
from tests.support import prerequisites, scripted
from tests.support.agent import Agent, write_pipeline
from tests.support.broker import KafkaBroker
from tests.support.cluster_server import SERVER_VARIABLES, ClusterServer
from tests.support.receiver import Receiver
from tests.support.servers import Influxd, VictoriaMetrics

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure():
    """Keep the processes that tests start from inheriting a signal that pytest was told to ignore.

    `nohup` ignores SIGHUP, and a script's background job ignores SIGINT and SIGQUIT. A handler
    that does nothing has the same effect on pytest, but a new program does not inherit it.
    """
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A missing prerequisite skips the test, except in CI, where it stays a failure."""
    report = yield
    missing = call.excinfo and call.excinfo.errisinstance(prerequisites.Missing)
    if missing and os.environ.get("CI", "").lower() != "true":
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1], str(call.excinfo.value))
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """What shares something slow to set up goes to one worker.

    The tests of Kafka mostly wait, so they are divided by file among three brokers.
    """
    for item in items:
        broker = f"kafka{zlib.crc32(item.path.name.encode()) % 3}"
        for fixture, group in (
            ("kafka", broker),
            ("source", "installation"),
            ("browser", "browser"),
        ):
            if fixture in item.fixturenames:
                item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def _own_folders(tmp_path_factory, monkeypatch):
    """No test sees another's state or socket, nor those of an agent that runs on this machine."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    monkeypatch.setenv("GPUSTREAM_RUNTIME_DIR", str(folder))
    for name in ("STATE_DIRECTORY", "GPUSTREAM_SOCKET", *SERVER_VARIABLES):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def influxd(tmp_path_factory):
    with Influxd(tmp_path_factory.mktemp("influxd")) as server:
        yield server


@pytest.fixture(scope="session")
def victoria_metrics(tmp_path_factory):
    with VictoriaMetrics(tmp_path_factory.mktemp("victoria")) as server:
        yield server


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    with KafkaBroker(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker


@pytest.fixture(scope="session")
def _libraries(tmp_path_factory):
    prerequisites.program("cc")
    folder = tmp_path_factory.mktemp("libraries")
    nvml_standin.build(folder / "nvml")
    nvml_standin.build(folder / "old-nvml", old_driver=True)
    return folder, amdsmi_standin.build(folder / "rocm")


def _use(standin, monkeypatch):
    for name, value in standin.environment.items():
        monkeypatch.setenv(name, value)
    return standin


@pytest.fixture
def nvml(request, _libraries, tmp_path, monkeypatch):
    """Three NVIDIA GPUs that answer every field, for each driver process that the test starts."""
    library = _libraries[0] / getattr(request, "param", "nvml")
    return _use(nvml_standin.NvmlStandIn(library, tmp_path / "nvml.state", 3), monkeypatch)


@pytest.fixture(scope="session")
def _older_rocm(tmp_path_factory):
    prerequisites.program("cc")
    folder = tmp_path_factory.mktemp("rocm-6.4")
    return folder, amdsmi_standin.build(folder, prerequisites.older_amdsmi() / "amdsmi", (25, 3))


@pytest.fixture
def amd(request, _libraries, tmp_path, monkeypatch):
    """An AMD node, without GPUs until the test adds them. It has ROCm 7.0 unless told "6.4"."""
    folder, types = _libraries[0] / "rocm", _libraries[1]
    if getattr(request, "param", None) == "6.4":
        folder, types = request.getfixturevalue("_older_rocm")
        monkeypatch.syspath_prepend(prerequisites.older_amdsmi())
    standin = amdsmi_standin.AmdSmiStandIn(folder, types, tmp_path / "amdsmi.state")
    return _use(standin, monkeypatch)


@pytest.fixture
def nvidia_node(_libraries, tmp_path, monkeypatch):
    """Call it with a name from `boards.NVIDIA_BOARDS` to get a node of those GPUs, all idle.

    The node answers child processes, and also `pynvml` in the test's own process.
    """
    with ExitStack() as stack:

        def make(board, count=None, **options):
            library = _libraries[0] / "nvml"
            node = NvidiaNode(library, tmp_path / "nvml.state", board, count, **options)
            monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(node.standin.library)))
            monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
            stack.callback(node.stop_real_time)
            return _use(node, monkeypatch)

        yield make


@pytest.fixture
def amd_node(amd):
    """Call it with a name from `boards.AMD_BOARDS` to get a node of those GPUs, all idle.

    The node answers child processes, and also `amdsmi` if the test then imports it.
    """
    with ExitStack() as stack:

        def make(board, count=None):
            node = AmdNode(amd, board, count)
            stack.callback(node.stop_real_time)
            return node

        yield make
    # The wrapper binds its library as it is imported, and the next test may have another.
    for name in [name for name in sys.modules if name.partition(".")[0] == "amdsmi"]:
        del sys.modules[name]


@pytest.fixture
def host_engine(monkeypatch):
    """DCGM's, with two GPUs and a switch."""
    monkeypatch.syspath_prepend(dcgm_standin.BINDINGS)
    monkeypatch.setenv("PYTHONPATH", str(dcgm_standin.BINDINGS))
    with dcgm_standin.HostEngine() as engine:
        monkeypatch.setenv("GPUSTREAM_DCGM_ADDRESS", engine.address)
        yield engine


@pytest.fixture
def procfs(tmp_path, monkeypatch):
    """A /proc of the test's own, as the host has it. Call it to add a process."""

    def add(pid, name, uid=0, cgroup="0::/init.scope"):
        (folder := tmp_path / f"proc/{pid}/fd").mkdir(parents=True)
        folder.with_name("comm").write_bytes(name + b"\n")
        folder.with_name("status").write_text(f"Name:\tx\nUid:\t{uid}\t0\t0\t0\n")
        folder.with_name("cgroup").write_text(cgroup + "\n")
        return folder.parent

    monkeypatch.setenv("GPUSTREAM_PROCFS", str(tmp_path / "proc"))
    add(2, b"kthreadd")
    return add


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def start(tmp_path):
    """Starts `gpustream run` on a pipeline given as keywords, or else another `command`."""
    agents = []

    def start(*arguments, stdout=None, command=None, **pipeline):
        path = write_pipeline(tmp_path, **pipeline)
        agents.append(Agent(path, *arguments, stdout=stdout, command=command))
        return agents[-1]

    yield start
    for agent in agents:
        agent.process.kill()
        agent.process.wait()


@pytest.fixture
def serve(tmp_path):
    """Starts a cluster's server. It takes the pipeline's sinks, and its source's options."""
    servers = []

    def serve(*sinks, **options):
        servers.append(ClusterServer(tmp_path / f"server{len(servers)}", sinks, **options))
        return servers[-1].start()

    yield serve
    for server in servers:
        server.kill()


@pytest.fixture
def timings(monkeypatch):
    """Return the timings of the agents that `scripted.make` builds, for the test to shorten."""
    monkeypatch.setattr(scripted, "TIMINGS", Timings())
    return scripted.TIMINGS
