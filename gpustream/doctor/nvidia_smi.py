"""Runs nvidia-smi, and translates its values into gpustream's fields and units.

`--query-gpu` gives most of the values, and is quick. The XML report adds those that `--query-gpu`
has no name for, and `nvlink` adds those of the links.
"""

import re
from functools import partial
from xml.etree import ElementTree

from gpustream.doctor.nvidia_smi_names import (
    COLUMNS,
    ELEMENTS,
    FABRIC_HEALTH,
    FABRIC_VERDICTS,
    LINK_COUNTERS,
    MIG_ELEMENTS,
    OTHER_COLUMNS,
    address,
    known_text,
)
from gpustream.doctor.tool import Bits, Query, Tool, ToolFailed, ToolGpu, quantity
from gpustream.drivers.inventory import has_uuid


class NvidiaSmi(Tool):
    """This queries NVIDIA's `nvidia-smi`, for whichever values the installed version has."""

    name = "nvidia-smi"
    _columns: list[str] | None = None
    _with_a_link_down: frozenset[str | None] = frozenset()

    def queries(self) -> list[Query]:
        return [
            self._query_gpus,
            partial(self._query_links, "-s"),
            partial(self._query_links, "-e"),
            partial(self._query_links, "-gt", "d"),
            self._query_xml,
        ]

    def _selection(self) -> list[str]:
        """Return the flag that leaves out the GPUs that are down, since one can fail a whole
        run."""
        names = (gpu["id"] if has_uuid(gpu) else gpu["index"] for gpu in self.only or ())
        return ["-i", ",".join(names)] if self.only else []

    async def _query_gpus(self) -> list[ToolGpu]:
        if not self._columns:
            # One name that this version lacks would fail the whole query.
            self._columns = known_columns(await self.run("--help-query-gpu"))
        if "uuid" not in self._columns:
            raise ToolFailed("`nvidia-smi --help-query-gpu` does not list the names of fields")
        query = f"--query-gpu={','.join(self._columns)}"
        text = await self.run(query, "--format=csv,noheader", *self._selection())
        return self.parsed(partial(parse_csv, self._columns), text, "--query-gpu")

    async def _query_xml(self) -> list[ToolGpu]:
        return self.parsed(parse_xml, await self.run("-q", "-x", *self._selection()), "-q -x")

    async def _query_links(self, *flags: str) -> list[ToolGpu]:
        """Run `nvlink` with these flags, and drop any sums that the tool's output cannot give."""
        text = await self.run("nvlink", *flags, *self._selection())
        gpus = self.parsed(parse_links, text, "nvlink")
        for gpu in gpus:
            if any(name == "link_active" and not up for (_, name), up in gpu.values.items()):
                self._with_a_link_down |= {gpu.uuid}
            elif flags != ("-s",) and gpu.uuid in self._with_a_link_down:
                # The tool leaves out a link that is down, whose count is still in the GPU's sums.
                gpu.values = {key: value for key, value in gpu.values.items() if key[0]}
        return gpus


def known_columns(help_text: str) -> list[str]:
    """Return the wanted names of `--query-gpu` that the tool's help text lists."""
    headings = (line for line in help_text.splitlines() if line.startswith('"'))
    known = {name for line in headings for name in re.findall(r'"([\w.]+)"', line)}
    return [name for name in (*COLUMNS, *OTHER_COLUMNS) if name in known]


def parse_csv(columns: list[str], text: str) -> list[ToolGpu]:
    """Return the GPUs in the output of `--query-gpu`, or raise ValueError if it has no rows."""
    # Warnings, such as that of a corrupted InfoROM, come on lines of their own among the rows.
    rows = [line.split(",") for line in text.splitlines()]
    if not (rows := [row for row in rows if len(row) == len(columns)]):
        raise ValueError(f"it has no row of {len(columns)} values: {text.strip()[:80]!r}")
    return [_from_row(dict(zip(columns, map(str.strip, row), strict=True))) for row in rows]


def _from_row(row: dict[str, str]) -> ToolGpu:
    """Return the GPU that one row of `--query-gpu` describes."""
    gpu = ToolGpu(known_text(row["uuid"]), address(row.get("pci.bus_id", "")))
    # The tool showed this margin years before NVML had a public call for it.
    gpu.uncertain = ((None, "temperature_margin_celsius"),)
    values = {
        name: convert(row[column]) for column, (name, convert) in COLUMNS.items() if column in row
    }
    if values.get("memory_total_bytes") == 0:  # The GPU shares the host's memory.
        values = {name: value for name, value in values.items() if not name.endswith("_bytes")}
    pages = [values.get(f"retired_pages_{kind}") for kind in ("correctable", "uncorrectable")]
    if isinstance(pages[0], int) and isinstance(pages[1], int):
        values["retired_pages"] = pages[0] + pages[1]
    gpu.add(values)
    gpu.add(_fabric(row.get("fabric.state", ""), row.get("fabric.status", "")))
    return gpu


def _fabric(state: str, status: str) -> dict[str, int | None]:
    """Translate the tool's words for the state and the status of the NVLink fabric into fields."""
    if state != "Completed":
        return {"fabric_state": {"Not Started": 1, "In Progress": 2}.get(state)}
    if status == "Success":
        return {"fabric_state": 3, "fabric_error_code": 0}
    return {"fabric_state": 4 if status.strip("[]") not in ("", "N/A") else None}


def parse_xml(text: str) -> list[ToolGpu]:
    """Return the GPUs in the output of `-q -x`, or raise ValueError if it is not XML."""
    # A process can have a name that makes the XML invalid.
    text = re.sub(r"<processes>.*?</processes>", "", text, flags=re.DOTALL)
    try:
        root = ElementTree.fromstring(text[max(0, text.find("<nvidia_smi_log")) :])
    except ElementTree.ParseError as error:
        raise ValueError(f"it is not XML ({error})") from None
    return [_from_element(element) for element in root.findall("gpu")]


def _from_element(element: ElementTree.Element) -> ToolGpu:
    """Return the GPU that one `gpu` element of the XML report describes."""

    def text_at(path: str, within: ElementTree.Element = element) -> str:
        return within.findtext(path, "").strip()

    gpu = ToolGpu(known_text(text_at("uuid")), address(element.get("id", "")))
    gpu.add({name: convert(text_at(path)) for path, (name, convert) in ELEMENTS.items()})
    gpu.add(_fabric(text_at("fabric/state"), text_at("fabric/status")))
    value = known = 0
    for place, item in enumerate(FABRIC_HEALTH):
        if verdict := FABRIC_VERDICTS.get(text_at(f"fabric/health/{item}").lower()):
            value |= verdict << 2 * place
            known |= 3 << 2 * place
    gpu.add({"fabric_health_mask": Bits(value, known) if known else None})
    instances = set()
    for mig in element.findall("mig_devices/mig_device"):
        # Compute instances share the memory of their GPU instance, which gpustream counts once.
        if (instance := text_at("gpu_instance_id", mig)) not in instances:
            instances.add(instance)
            values = {
                name: convert(text_at(path, mig)) for path, (name, convert) in MIG_ELEMENTS.items()
            }
            gpu.add(values, f"MIG {instance}.{text_at('compute_instance_id', mig)}")
    return gpu


def parse_links(text: str) -> list[ToolGpu]:
    """Return the GPUs in the output of `nvlink`, with each link's values and their sums."""
    gpus = []
    sections = re.split(r"^GPU \d+: .*\(UUID: (\S+)\)\s*$", text, flags=re.MULTILINE)
    for uuid, section in zip(sections[1::2], sections[2::2], strict=True):
        gpus.append(gpu := ToolGpu(uuid))
        totals: dict[str, int | float] = {}
        for link, rest in re.findall(r"^\s*Link (\d+): (.*?)\s*$", section, re.MULTILINE):
            label, _, number = rest.partition(": ")
            if rest == "<inactive>" or re.fullmatch(r"[\d.]+ GB/s", rest):
                gpu.add({"link_active": int(rest != "<inactive>")}, f"link {link}")
            elif label.lower() in LINK_COUNTERS:
                name, total = LINK_COUNTERS[label.lower()]
                count = quantity(number, {"": 1, "KiB": 1024})
                if name:
                    gpu.add({name: count}, f"link {link}")
                if count is not None:
                    totals[total] = totals.get(total, 0) + count
        states = [state for (_, name), state in gpu.values.items() if name == "link_active"]
        # A port that the board never uses is shown as inactive too.
        gpu.uncertain = tuple(k for k, up in gpu.values.items() if k[1] == "link_active" and not up)
        # The links are counted only if every state was understood, since a link in another state,
        # such as asleep, may count as up.
        if states and len(states) == len(re.findall(r"Link \d+: [^:\n]*$", section, re.MULTILINE)):
            totals["interconnect_links_up"] = states.count(1)
        elif "information as all links are inactive" in section.lower():
            totals["interconnect_links_up"] = 0
            gpu.uncertain = ((None, "interconnect_links_up"),)
        gpu.add(totals)
    return gpus
