"""Runs every step of `gpustream doctor` for each driver, and gives the verdict."""

from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup

from gpustream import node
from gpustream.doctor import recording
from gpustream.doctor.amd_smi import AmdSmi
from gpustream.doctor.blind_rules import Cause, GpuFacts, blind_rules, kernel_log_problem
from gpustream.doctor.comparison import Comparer
from gpustream.doctor.nvidia_smi import NvidiaSmi
from gpustream.doctor.report import DriverReport, GpuReport, Report
from gpustream.doctor.survey import Survey
from gpustream.doctor.tool import Tool
from gpustream.drivers import pci
from gpustream.errors import DriverAbsent, DriverUnavailable
from gpustream.watch.engine import Engine
from gpustream.wording import counted

_TOOLS: dict[str, type[Tool]] = {"nvml": NvidiaSmi, "amdsmi": AmdSmi}
_KERNEL_MODULES = {"nvml": "module/nvidia", "amdsmi": "module/amdgpu"}


class Settings(NamedTuple):
    """This holds the choices that were made on the command line."""

    drivers: tuple[str, ...]
    polls: int
    """This many polls are timed, one each second."""
    tool_seconds: float
    """All runs of a vendor's tool together may take this long."""
    kernel_log: Path
    is_recorded: bool
    """This is true if `--record` was given, so that even a driver that fails to open is
    recorded."""


class Examination:
    """This is one run of `gpustream doctor`. Afterwards, `recordings` holds each driver's calls."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._reports: dict[str, DriverReport] = {}
        self._unavailable: dict[str, str] = {}
        self._broken: list[str] = []
        self.recordings: dict[str, recording.Recording] = {}

    async def run(self) -> Report:
        """Check all the drivers side by side, and return the report."""
        log_problem = await kernel_log_problem(self._settings.kernel_log)
        async with anyio.create_task_group() as supervisors:
            async with anyio.create_task_group() as checks:
                for driver in self._settings.drivers:
                    checks.start_soon(self._check, driver, supervisors, log_problem)
            supervisors.cancel_scope.cancel()
        drivers = [self._reports[name] for name in self._settings.drivers if name in self._reports]
        unavailable = dict(sorted(self._unavailable.items()))
        broken = sorted(self._broken)
        return Report(version("gpustream"), drivers, unavailable, broken, *verdict(drivers, broken))

    async def _check(self, driver: str, supervisors: TaskGroup, log_problem: Cause | None) -> None:
        """Open one driver, and store its report and its recording, or else why it cannot be
        opened."""
        engine = Engine(driver, {}, node.default_host())
        try:
            await supervisors.start(engine.supervisor.run)
        except DriverUnavailable as error:
            self._unavailable[driver] = str(error)
            if not isinstance(error, DriverAbsent):
                self._broken.append(driver)
                if self._settings.is_recorded:
                    self.recordings[driver] = await recording.record(driver)
            elif await anyio.Path(node.sysfs() / _KERNEL_MODULES[driver]).exists():
                self._broken.append(driver)
            return
        report = self._reports[driver] = await self._survey(engine, log_problem)
        # The engine still holds the GPUs, so the probe need not wait for them to start again.
        calls = self.recordings[driver] = await recording.record(driver)
        report.calls, report.call_problems = calls.times(), calls.problems

    async def _survey(self, engine: Engine, log_problem: Cause | None) -> DriverReport:
        """Measure an open driver's polls, compare them with the tool, and find the blind rules."""
        survey = Survey(engine)
        cost = await survey.measure_cost(self._settings.polls)
        await survey.watch_everything()
        only = survey.gpus_to_ask_about()
        comparer = Comparer(survey, _TOOLS[engine.driver](self._settings.tool_seconds, only))
        tool = await comparer.compare()
        survey.stop()
        statuses = engine.status_log.statuses
        misses = [compared for compared in tool.disagreements() if not compared.gpustream]
        facts = [
            GpuFacts(
                gpu["index"],
                statuses[gpu["id"]],
                has_mig=survey.latest(gpu, "mig_enabled") == 1,
                is_ecc_off=survey.latest(gpu, "ecc_enabled") == 0,
                is_asleep=pci.is_suspended(gpu.get("pci", "")),
                driver_version=str(survey.latest(gpu, "driver_version") or ""),
                misread={miss.field for miss in misses if miss.gpu == gpu["index"]},
            )
            for gpu in survey.gpus_up()
        ]
        gpus = [
            GpuReport(gpu["index"], dict(gpu), survey.problem_of(gpu), statuses[gpu["id"]])
            for gpu in engine.gpus
        ]
        blind = blind_rules(engine.driver, facts, log_problem)
        return DriverReport(engine.driver, engine.versions, gpus, tool, cost, blind)


def verdict(drivers: list[DriverReport], broken: list[str]) -> tuple[Any, str]:
    """Return the report's status, and the sentences that explain it."""
    gpus = [gpu for driver in drivers for gpu in driver.gpus]
    down = sum(bool(gpu.problem) for gpu in gpus)
    if not gpus:
        return "unreadable", "No GPU can be read."
    sentences, statuses = [], set()
    if down:
        statuses.add("unreadable")
        sentences.append(f"{down} of {counted(len(gpus), 'GPU')} could not be read.")
    for tool in (driver.tool for driver in drivers):
        count, wrong = len(tool.comparisons), len(tool.disagreements())
        if wrong:
            statuses.add("disagrees")
            sentences.append(f"gpustream disagrees with {tool.name} on {wrong} of {count} values.")
        elif not count:
            statuses.add("not_compared")
            why = "gave no values" if tool.is_installed else "is not installed"
            sentences.append(f"Nothing was compared with {tool.name}, which {why}.")
        else:
            statuses.add("partly_compared" if tool.problems else "agrees")
            rest = f", but {tool.name} failed to give the rest" if tool.problems else ""
            sentences.append(f"gpustream agrees with {tool.name} on {count} values{rest}.")
    for name in broken:
        statuses.add("partly_compared" if "agrees" in statuses else "not_compared")
        sentences.append(f"The GPUs of {name}, if there are any, were not checked.")
    entries = (entry for driver in drivers for entry in driver.blind_rules)
    blind = {entry.rule for entry in entries if entry.kind == "fixable"}
    if blind:
        sentences.append(f"{counted(len(blind), 'blind rule')} can be fixed.")
    if len(statuses) > 1:
        statuses.add("partly_compared")
    order = ("disagrees", "unreadable", "partly_compared", "not_compared", "agrees")
    return min(statuses, key=order.index), " ".join(sentences)
