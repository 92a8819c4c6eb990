"""Works out the contents of a node's annotations from the latest samples of its GPUs."""

import math
from collections.abc import Mapping
from typing import Any

from gpustream.fields.rdc import gpu_indexes
from gpustream.records import Record

Facts = dict[str, Any]

_MOST_PROCESSES = 64
_GIB = 1 << 30
# A change up to this size is not worth a patch, by the end of the value's name. For a period, the
# limit is 5% instead.
_LEAST_CHANGES = {"_bytes": 256 << 20, "_percent": 5, "period": 0}


def facts(
    samples: list[Record], peaks: Mapping[str, Mapping[str, float]], with_processes: bool
) -> dict[str, Facts]:
    """Return the contents of each annotation, by its name without the prefix, such as `gpu-0`.

    A GPU that is down gets no annotation, since nothing is known about it.
    """
    gpus = [sample for sample in samples if sample.tags["entity"] == "gpu"]
    indexes = gpu_indexes(gpu.tags for gpu in gpus)
    found: dict[str, Facts] = {}
    static_facts = []
    for gpu in sorted(gpus, key=lambda gpu: indexes[gpu.tags["host"], gpu.tags["id"]]):
        tags, values, index = gpu.tags, gpu.values, indexes[gpu.tags["host"], gpu.tags["id"]]
        if values.get("up") == 0:
            continue
        gpu_facts: Facts = {"v": 1, "id": tags["id"], "simulated": "simulated" in tags or None}
        gpu_facts |= {name: values.get(name) for name in ("memory_used_bytes", "memory_free_bytes")}
        gpu_facts |= {
            f"peak_{name}": round(peak) for name, peak in peaks.get(tags["id"], {}).items()
        }
        if with_processes:
            gpu_facts |= _processes(samples, tags["id"])
        if "cyclic" in values:
            gpu_facts["cyclic_pattern"] = bool(values["cyclic"])
            gpu_facts["period"] = values.get("cycle_period_seconds") if values["cyclic"] else None
        found[f"gpu-{index}"] = _without_unknowns(gpu_facts)
        static: Facts = {"index": index} | {tag: tags.get(tag) for tag in ("id", "vendor", "model")}
        for name in ("memory_total_bytes", "pcie_link_generation", "pcie_link_max_width"):
            static[name] = values.get(name)
        static_facts.append(_without_unknowns(static))
    if static_facts:
        found["gpu-static"] = {"v": 1, "count": len(static_facts), "gpus": static_facts}
    return found


def _processes(samples: list[Record], gpu: str) -> Facts:
    """Return the count and the list of the processes on a GPU, including its instances."""
    holders = {gpu, *(s.tags["id"] for s in samples if s.tags.get("parent") == gpu)}
    processes = [
        s for s in samples if s.tags["entity"] == "process" and s.tags.get("parent") in holders
    ]
    listed = [
        _without_unknowns(
            {"pid": int(s.tags["process_id"]), "memory_bytes": s.values.get("process_memory_bytes")}
        )
        for s in processes
        if s.tags.get("process_id", "").isdecimal()
    ]
    listed.sort(key=lambda process: process["pid"])
    return {"process_count": len(processes), "processes": listed[:_MOST_PROCESSES]}


def as_alnair(facts: Facts) -> Facts:
    """Convert an annotation's contents to the names and units that Alnair uses."""
    if "gpus" in facts:
        first = facts["gpus"][0]
        link = [first.get(name) for name in ("pcie_link_generation", "pcie_link_max_width")]
        static = {"count": facts["count"], "model": first.get("model")}
        static["mem_size"] = _gigabytes(first.get("memory_total_bytes"))
        return _without_unknowns(
            static | {"pcie_gen_width": "{}x{}".format(*link) if all(link) else None}
        )
    # Rounded down, since a scheduler must not be promised more than there is.
    free = f"{facts['memory_free_bytes'] // _GIB}GB" if "memory_free_bytes" in facts else None
    named: Facts = {"mem_used": _gigabytes(facts.get("memory_used_bytes")), "mem_free": free}
    named |= {
        "process_cnt": facts.get("process_count"),
        "cyclic_pattern": facts.get("cyclic_pattern"),
    }
    texts = {"period": "period", "max_mem_util": "peak_memory_util_percent"}
    texts["max_gpu_util"] = "peak_gpu_util_percent"
    named |= {name: str(facts[ours]) for name, ours in texts.items() if ours in facts}
    if "processes" in facts:
        named["pid-mem"] = {
            str(p["pid"]): _gigabytes(p.get("memory_bytes")) for p in facts["processes"]
        }
    return _without_unknowns(named | {"simulated": facts.get("simulated")})


def is_alike(old: Any, new: Any, name: str = "") -> bool:
    """Return whether two versions of an annotation differ too little to be worth a patch.

    `name` is the key under which the two values stand. Free memory that falls below a whole GiB
    always counts as a change, since a scheduler may rely on it.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(is_alike(old[key], new[key], key) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(is_alike, old, new))
    least = next((least for end, least in _LEAST_CHANGES.items() if name.endswith(end)), None)
    if least is None or old == new:
        return bool(old == new)
    if name == "memory_free_bytes" and new // _GIB < old // _GIB:
        return False
    return math.isclose(old, new, rel_tol=0.05 if name == "period" else 0, abs_tol=least)


def _gigabytes(size: int | None) -> str | None:
    """Return a size as Alnair writes it: in GiB, rounded up, with the suffix `GB`."""
    return None if size is None else f"{-(-size // _GIB)}GB"


def _without_unknowns(facts: Facts) -> Facts:
    return {name: value for name, value in facts.items() if value is not None}
