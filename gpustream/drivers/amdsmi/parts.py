"""Reads an AMD GPU's partitions, XGMI links and processes."""

import ctypes
from functools import partial
from typing import Any

from gpustream.drivers.amdsmi.device import ALL_ONES, Device, classify
from gpustream.drivers.amdsmi.fields import TABLE, mean_percent
from gpustream.drivers.device_cache import cached_call
from gpustream.drivers.owners import MOST_PROCESSES, process_tags
from gpustream.drivers.protocol import Parts, Status, link_tags
from gpustream.drivers.table import (
    attempt,
    collect_parts,
    collect_subdevices,
    fields_among,
    in_64_bits,
    read_fields,
)

_MEMORY = ("memory_used_bytes", "memory_free_bytes", "memory_total_bytes", "memory_used_percent")
PARTITION_FIELDS = ("gpu_util_percent", "compute_units", *_MEMORY)
LINK_FIELDS = ("link_active", "link_tx_bytes", "link_rx_bytes", "link_bytes_per_second")
PROCESS_FIELDS = ("process_memory_bytes", "process_util_percent", "process_compute_units")


def partitions(gpu: Device, layout: dict[str, str], fields: tuple[str, ...]) -> Parts:
    """Return a sample of these fields for each of the GPU's partitions.

    Power, energy, temperatures and clocks belong to the whole GPU, so they are left out, although
    some partitions' handles repeat them.
    """
    profile = {"profile": "/".join(layout.values())} if layout else {}
    found = []
    for number, partition in enumerate(gpu.partitions):
        wanted = fields_among(fields, ("compute_units",))
        if fields_among(fields, _MEMORY) and number in attempt(
            lambda: _partitions_with_own_memory(gpu), _no_partitions
        ):
            wanted += fields_among(fields, _MEMORY)
        readout = read_fields(TABLE, wanted, partition, classify)
        if "gpu_util_percent" in fields and hasattr(table := _table(gpu), "xcp_stats"):
            engines = table.xcp_stats[number].gfx_busy_inst if number < len(table.xcp_stats) else ()
            if not isinstance(busy := mean_percent(engines), Status):
                readout.values["gpu_util_percent"] = busy
        tags = {"entity": "partition", "id": f"/{number}", "parent": ""}
        found.append((tags | {"partition_id": str(number)} | profile, readout))
    return collect_subdevices(found)


def _no_partitions(error: Exception) -> Any:
    """Return no partitions after an error, or raise GpuLost if the error means that."""
    classify(error)
    return ()


@cached_call
def _partitions_with_own_memory(gpu: Device) -> set[int]:
    """Return the partitions whose handles give their own memory, and not the whole GPU's."""
    answers = [attempt(partition.memory, classify) for partition in gpu.partitions]
    totals = {n: answer[1] for n, answer in enumerate(answers) if not isinstance(answer, Status)}
    whole = gpu.memory()
    vram = attempt(lambda: gpu.smi.amdsmi_get_gpu_vram_info(gpu.handle)["vram_size"], classify)
    sizes = [*totals.values(), 0 if isinstance(whole, Status) else whole[1]]
    sizes.append(vram << 20 if type(vram) is int and vram not in ALL_ONES else 0)
    return {number for number, total in totals.items() if total < 0.75 * max(sizes)}


def _table(gpu: Device) -> Any:
    """Return this poll's metrics table or a Status, and read the table if that is still needed."""
    if gpu.table is None:
        answer = attempt(gpu.metrics, classify)
        gpu.table = answer if isinstance(answer, Status) else answer[0]
    return gpu.table


def links(gpu: Device, fields: tuple[str, ...]) -> Parts:
    """Return a sample of these fields for each of the GPU's XGMI links."""
    if isinstance(table := _table(gpu), Status):
        return Parts([], dict.fromkeys(fields, table))
    found = []
    for number, (read, written) in enumerate(
        zip(table.xgmi_read_data_acc, table.xgmi_write_data_acc, strict=True)
    ):
        state = table.xgmi_link_status[number] if hasattr(table, "xgmi_link_status") else None
        is_counted = 2**64 - 1 not in (read, written)
        # The table also has entries for the GPU's link to itself, and for links that it lacks.
        if state not in (0, 1) and not (is_counted and (read or written)):
            continue
        values: dict[str, Any] = {"link_active": state} if state in (0, 1) else {}
        if is_counted:
            values["link_tx_bytes"] = in_64_bits(written * 1024)
            values["link_rx_bytes"] = in_64_bits(read * 1024)
            if (name := "link_bytes_per_second") in fields:
                values[name] = gpu.per_second(name, number, (read + written) * 1024)
        found.append((link_tags(number), {n: values.get(n, Status.UNSUPPORTED) for n in fields}))
    return (
        collect_parts(found, keep_empty=False) if found else _no_samples(fields, Status.UNSUPPORTED)
    )


def processes(gpu: Device, fields: tuple[str, ...]) -> Parts:
    """Return a sample of these fields for each process that uses the GPU or a partition of it."""
    holders = {f"/{number}": partition for number, partition in enumerate(gpu.partitions)} or {
        "": gpu
    }
    found, refusal = [], None
    for parent, holder in holders.items():
        listed = attempt(partial(_process_list, holder), classify)
        if isinstance(listed, Status):
            refusal = listed
            continue
        for process in listed:
            # ROCm opens every GPU, so a process is listed on those that it does not use too.
            if process.memory_usage.vram_mem or process.engine_usage.gfx:
                values = {name: _process_value(holder, process, name) for name in fields}
                found.append((process_tags(parent, process.pid), values))
    return collect_parts(found) if found else _no_samples(fields, refusal)


def _process_list(holder: Device) -> list[Any]:
    """Return the device's processes, as the library's raw structs.

    The wrapper's own function fails on a name that is not valid UTF-8, as when the kernel has cut
    the name short.
    """
    raw, count = holder.smi.amdsmi_wrapper, ctypes.c_uint32(MOST_PROCESSES)
    listed = (raw.amdsmi_proc_info_t * MOST_PROCESSES)()
    if code := raw.amdsmi_get_gpu_process_list(holder.handle, ctypes.byref(count), listed):
        raise holder.smi.AmdSmiLibraryException(code)
    return list(listed[: count.value])


def _no_samples(fields: tuple[str, ...], why: Status | None) -> Parts:
    """Return no samples, with the same status for each of these fields."""
    return Parts([], dict.fromkeys(fields, why))


def _process_value(holder: Device, process: Any, name: str) -> Any:
    """Return the value of one field of a process, or a Status."""
    if name == "process_memory_bytes":
        held = process.memory_usage.vram_mem
        return Status.UNSUPPORTED if held in ALL_ONES else held
    if name == "process_compute_units":
        # The kernel counts these only on Instinct GPUs. For any other, the library gives 0.
        target = read_fields(TABLE, ("gfx_target",), holder, classify).values.get("gfx_target")
        count = getattr(process, "cu_occupancy", None)
        is_known = str(target).startswith("gfx9") and type(count) is int and count not in ALL_ONES
        return count if is_known else Status.UNSUPPORTED
    # The kernel does not time compute queues, which leaves this at 0 however busy they are.
    if not 0 < (nanoseconds := process.engine_usage.gfx) < 2**64 - 1:
        return Status.UNSUPPORTED
    busy = holder.per_second(name, process.pid, nanoseconds)
    return busy if isinstance(busy, Status) else min(busy / 1e7, 100.0)
