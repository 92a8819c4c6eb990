"""Works out which GPUs a command can see, from its environment, as CUDA and ROCm do."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpustream.jobs.amd_devices import compute_devices
from gpustream.jobs.meter import names_device

Tags = dict[str, str]
Warn = Callable[[str], None]

_CUDA, _HIP, _ROCR = (f"{kind}_VISIBLE_DEVICES" for kind in ("CUDA", "HIP", "ROCR"))


class _RocmDevice(NamedTuple):
    """This is a GPU or a partition, as ROCm sees it."""

    tags: Tags | None
    """These are the device's tags, or None if the driver does not list it."""
    uuid: str
    """This is ROCm's UUID: `gpu-` followed by the chip's serial number."""


def names_amd_serials(environment: Mapping[str, str]) -> bool:
    """Return whether a variable names a GPU by UUID, which for ROCm is made of a serial number."""
    return any("GPU-" in environment.get(name, "").upper() for name in (_CUDA, _HIP, _ROCR))


def visible_devices(
    environment: Mapping[str, str], known: list[Tags], serials: Mapping[str, str], warn: Warn
) -> list[str]:
    """Return the ids of the devices among `known` that the environment leaves visible.

    The name `all` stands for every GPU. `serials` maps the id of each AMD GPU to its `asic_serial`.
    """
    cuda, hip, rocr = map(environment.get, (_CUDA, _HIP, _ROCR))
    if cuda is None and hip is None and rocr is None:
        return ["all"]
    amd = [tags for tags in known if tags.get("vendor") == "amd"]
    others = [tags for tags in known if tags.get("vendor") != "amd"]
    chosen = []
    if others and (cuda is not None or not amd):
        listed = rocr if cuda is None else cuda
        chosen += (
            ["all"] if listed is None else _select_as_cuda_does(listed, others, environment, warn)
        )
    if amd and (cuda is None or hip is not None or rocr is not None or not others):
        devices = _rocm_devices(amd, serials)
        # HIP's variable selects among the devices that ROCR's has left. Slurm sets both variables
        # to the same list, which must be applied only once.
        for text in dict.fromkeys((rocr, cuda if hip is None else hip)):
            if text is not None:
                devices = _select_as_rocm_does(text, devices, warn)
        chosen += [device.tags["id"] for device in devices if device.tags]
    return chosen


def _select_as_cuda_does(
    text: str, known: list[Tags], environment: Mapping[str, str], warn: Warn
) -> list[str]:
    """Return the ids of the devices that a list such as CUDA_VISIBLE_DEVICES names.

    As in CUDA, the start of a UUID is enough, and the list ends at the first invalid name.
    """
    chosen: list[str] = []
    for name in _split_names(text):
        ids = {tags["id"] for tags in known if names_device(name, tags)}
        if not ids and name.startswith(("GPU-", "MIG-")):
            ids = {tags["id"] for tags in known if tags["id"].lower().startswith(name.lower())}
        if len(ids) != 1:
            warn(
                f"the environment's {name!r} does not name exactly one GPU, so the list ends there"
            )
            break
        chosen += ids
    models = {tags.get("model") for tags in known if tags["entity"] == "gpu"}
    is_by_bus = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if len(models) > 1 and not is_by_bus and any(map(str.isdigit, _split_names(text))):
        warn(
            "CUDA numbers GPUs of different models by their speed, so the wrong GPU may be "
            "measured; "
            "set CUDA_DEVICE_ORDER=PCI_BUS_ID, or name the GPUs by UUID"
        )
    return chosen


def _select_as_rocm_does(text: str, devices: list[_RocmDevice], warn: Warn) -> list[_RocmDevice]:
    """Return the devices that a list names by position or UUID, up to its first invalid name."""
    chosen = []
    for name in _split_names(text):
        if name.isdecimal():
            found = devices[int(name) : int(name) + 1]
        else:
            found = [device for device in devices if _names_rocm_device(name, device)]
        if not found:
            warn(
                f"the environment's {name!r} does not name exactly one GPU, so the list ends there"
            )
            break
        chosen.append(found[0])
    return chosen


def _names_rocm_device(name: str, device: _RocmDevice) -> bool:
    serial = name.lower().removeprefix("gpu-")
    if serial and name.lower().startswith("gpu-"):
        forms = f"gpu-{serial}", f"gpu-{serial.zfill(16)}"
        if device.uuid.startswith(forms):
            return True
    return bool(device.tags and names_device(name, device.tags))


def _rocm_devices(known: list[Tags], serials: Mapping[str, str]) -> list[_RocmDevice]:
    """Return the devices in the order in which ROCm numbers them.

    ROCm counts each partition as a GPU, and follows the kernel's order, which may differ from the
    driver library's. The library's order is used only if the kernel's cannot be read.
    """
    if topology := compute_devices():
        return [
            _RocmDevice(
                next((tags for tags in known if names_device(device.name, tags)), None),
                f"gpu-{device.unique_id:016x}",
            )
            for device in topology
        ]
    devices = []
    for gpu in (tags for tags in known if tags["entity"] == "gpu"):
        uuid = "gpu-" + serials.get(gpu["id"], "").lower().removeprefix("0x").zfill(16)
        partitions = [tags for tags in known if tags.get("parent") == gpu["id"]]
        devices += [_RocmDevice(tags, uuid) for tags in partitions or [gpu]]
    return devices


def _split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")] if text.strip() else []
