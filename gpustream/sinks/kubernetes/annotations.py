"""What the node's annotations say of its GPUs."""

import math
from collections.abc import Mapping
from typing import Any

from gpustream.fields.rdc import gpu_indexes
from gpustream.records import Record

Facts = dict[str, Any]

_MOST_PROCESSES = 64
_GIB = 1 << 30
# Up to this, or a twentieth of a period, is no real change.
_LEAST_CHANGES = {"_bytes": 256 << 20, "_percent": 5, "period": 0}


def facts(
    samples: list[Record], peaks: Mapping[str, Mapping[str, float]], with_processes: bool
) -> dict[str, Facts]:
    """By the end of each key. A GPU that is down has none, as nothing of it is known."""
    gpus = [sample for sample in samples if sample.tags["entity"] == "gpu"]
    indexes = gpu_indexes(gpu.tags for gpu in gpus)
    found: dict[str, Facts] = {}
    fixed = []
    for gpu in sorted(gpus, key=lambda gpu: indexes[gpu.tags["host"], gpu.tags["id"]]):
        tags, values, index = gpu.tags, gpu.values, indexes[gpu.tags["host"], gpu.tags["id"]]
        if values.get("up") == 0:
            continue
        own: Facts = {"v": 1, "id": tags["id"], "simulated": "simulated" in tags or None}
        own |= {name: values.get(name) for name in ("memory_used_bytes", "memory_free_bytes")}
        own |= {f"peak_{name}": round(peak) for name, peak in peaks.get(tags["id"], {}).items()}
        if with_processes:
            own |= _processes(samples, tags["id"])
        if "cyclic" in values:
            own["cyclic_pattern"] = bool(values["cyclic"])
            own["period"] = values.get("cycle_period_seconds") if values["cyclic"] else None
        found[f"gpu-{index}"] = _known(own)
        static: Facts = {"index": index} | {tag: tags.get(tag) for tag in ("id", "vendor", "model")}
        for name in ("memory_total_bytes", "pcie_link_generation", "pcie_link_max_width"):
            static[name] = values.get(name)
        fixed.append(_known(static))
    return found | {"gpu-static": {"v": 1, "count": len(fixed), "gpus": fixed}} if fixed else {}


def _processes(samples: list[Record], gpu: str) -> Facts:
    holders = {gpu, *(s.tags["id"] for s in samples if s.tags.get("parent") == gpu)}
    own = [s for s in samples if s.tags["entity"] == "process" and s.tags.get("parent") in holders]
    listed = [
        _known(
            {"pid": int(s.tags["process_id"]), "memory_bytes": s.values.get("process_memory_bytes")}
        )
        for s in own
        if s.tags.get("process_id", "").isdecimal()
    ]
    listed.sort(key=lambda process: process["pid"])
    return {"process_count": len(own), "processes": listed[:_MOST_PROCESSES]}


def as_alnair(own: Facts) -> Facts:
    """Its names and units, but as JSON."""
    if "gpus" in own:
        first = own["gpus"][0]
        link = [first.get(name) for name in ("pcie_link_generation", "pcie_link_max_width")]
        static = {"count": own["count"], "model": first.get("model")}
        static["mem_size"] = _gigabytes(first.get("memory_total_bytes"))
        return _known(static | {"pcie_gen_width": "{}x{}".format(*link) if all(link) else None})
    # Rounded down, since a scheduler must not be promised more than there is.
    free = f"{own['memory_free_bytes'] // _GIB}GB" if "memory_free_bytes" in own else None
    named: Facts = {"mem_used": _gigabytes(own.get("memory_used_bytes")), "mem_free": free}
    named |= {"process_cnt": own.get("process_count"), "cyclic_pattern": own.get("cyclic_pattern")}
    texts = {"period": "period", "max_mem_util": "peak_memory_util_percent"}
    texts["max_gpu_util"] = "peak_gpu_util_percent"
    named |= {name: str(own[ours]) for name, ours in texts.items() if ours in own}
    if "processes" in own:
        named["pid-mem"] = {
            str(p["pid"]): _gigabytes(p.get("memory_bytes")) for p in own["processes"]
        }
    return _known(named | {"simulated": own.get("simulated")})


def is_alike(old: Any, new: Any, name: str = "") -> bool:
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
    return None if size is None else f"{-(-size // _GIB)}GB"


def _known(own: Facts) -> Facts:
    return {name: value for name, value in own.items() if value is not None}
