"""Stand-ins for nvidia-smi and amd-smi, which read the stand-in libraries as the real ones would.

The formats are those of real output: for nvidia-smi, the captures in
utkuozdemir/nvidia_gpu_exporter and influxdata/telegraf, and versions 535 and 550 run on NVIDIA's
mock NVML; for amd-smi, the programs of ROCm 6.1 to 10.1 run on the amdsmi stand-in.
"""

import json
import os
import sys
import time
from pathlib import Path


class VendorTool:
    """Puts the tool first on the PATH. `set` changes how it behaves:

    says:      text to print in place of a value, by nvidia-smi's name or amd-smi's key
    says_once: the same, in the first query only
    hangs_on:  an argument with which it never ends
    fails_on:  an argument with which it fails
    lacks:     names or flags that this version does not know
    lists:     the indexes of the GPUs that it prints, in that order
    """

    def __init__(self, name, folder, monkeypatch):
        folder.mkdir(exist_ok=True)
        self._settings, self._log = folder / f"{name}.json", folder / f"{name}.log"
        program = folder / name
        program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -P "{__file__}" "$0" "$@"\n')
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        self.set()

    def set(self, **settings):
        self._settings.write_text(json.dumps(settings))
        self._log.write_text("")

    def runs(self):
        return self._log.read_text().splitlines()


def _or_missing(read, missing):
    try:
        return read()
    except Exception as error:
        return "[Insufficient Permissions]" if getattr(error, "value", 0) == 4 else missing


def _nvidia_columns(nvml, gpu):
    def get(name, *arguments):
        return getattr(nvml, f"nvmlDeviceGet{name}")(gpu, *arguments)

    def field(field_id, scope=0):
        (entry,) = get("FieldValues", [(field_id, scope)])
        nvml._nvmlCheckReturn(entry.nvmlReturn)
        return entry.value.uiVal if entry.valueType == 1 else entry.value.ullVal

    def mib(member):
        return f"{round(getattr(get('MemoryInfo', nvml.nvmlMemory_v2), member) / 2**20)} MiB"

    return field, {
        "uuid": lambda: get("UUID"),
        "pci.bus_id": lambda: get("PciInfo").busId,
        "name": lambda: get("Name"),
        "serial": lambda: get("Serial"),
        "driver_version": nvml.nvmlSystemGetDriverVersion,
        "utilization.gpu": lambda: f"{get('UtilizationRates').gpu} %",
        "utilization.memory": lambda: f"{get('UtilizationRates').memory} %",
        "memory.total": lambda: mib("total"),
        "memory.used": lambda: mib("used"),
        "memory.free": lambda: mib("free"),
        "power.draw": lambda: f"{get('PowerUsage') / 1000:.2f} W",
        "enforced.power.limit": lambda: f"{get('EnforcedPowerLimit') / 1000:.2f} W",
        "temperature.gpu": lambda: get("Temperature", 0),
        "fan.speed": lambda: f"{get('FanSpeed')} %",
        "clocks.current.sm": lambda: f"{get('ClockInfo', 1)} MHz",
        "clocks_event_reasons.active": lambda: f"0x{get('CurrentClocksThrottleReasons'):016X}",
        "pcie.link.width.current": lambda: get("CurrPcieLinkWidth"),
        "ecc.mode.current": lambda: field(4) >= 0 and "Enabled",
        "ecc.errors.corrected.volatile.total": lambda: field(3),
        "ecc.errors.uncorrected.volatile.total": lambda: field(4),
        "remapped_rows.pending": lambda: ("No", "Yes")[field(144)],
        "mig.mode.current": lambda: ("Disabled", "Enabled")[get("MigMode")[0]],
    }


def _nvidia_smi(arguments, settings):
    import pynvml as nvml

    names = [n for n in _nvidia_columns(nvml, None)[1] if n not in settings.get("lacks", ())]
    if "--help-query-gpu" in arguments:
        return "".join(f'"{name}"\nWhat it means.\n\n' for name in names)
    nvml.nvmlInit()
    chosen = arguments[arguments.index("-i") + 1].split(",") if "-i" in arguments else None
    lines = []
    for index in settings.get("lists", range(nvml.nvmlDeviceGetCount())):
        # Without a way to name a GPU that hangs, it must not be touched when others are chosen.
        if chosen and not any(n == str(index) or n.endswith(f"{index:012x}") for n in chosen):
            continue
        gpu = nvml.nvmlDeviceGetHandleByIndex(index)
        field, columns = _nvidia_columns(nvml, gpu)
        if arguments[0] == "nvlink":
            lines.append(f"GPU {index}: {columns['name']()} (UUID: {columns['uuid']()})")
            lines += _nvlink_lines(nvml, gpu, field, arguments[1])
        elif arguments[0] == "-q":
            replays = _or_missing(lambda: field(94), "N/A")  # noqa: B023
            lines.append(
                f'<gpu id="{columns["pci.bus_id"]()}"><uuid>{columns["uuid"]()}</uuid>'
                f"<pci><replay_counter>{replays}</replay_counter></pci></gpu>"
            )
        else:
            asked = arguments[0].removeprefix("--query-gpu=").split(",")
            if unknown := [name for name in asked if name not in names]:
                print(f'Field "{unknown[0]}" is not a valid field to query.\n')
                sys.exit(2)
            cells = (settings["says"].get(n, _or_missing(columns[n], "[N/A]")) for n in asked)
            lines.append(", ".join(map(str, cells)))
    text = "\n".join(lines)
    return f"<nvidia_smi_log>{text}</nvidia_smi_log>" if arguments[0] == "-q" else text


def _nvlink_lines(nvml, gpu, field, flag):
    for link in range(_or_missing(lambda: field(91), 0)):
        state = _or_missing(lambda: nvml.nvmlDeviceGetNvLinkState(gpu, link), None)  # noqa: B023
        if flag == "-s" and state is not None:
            yield f"\t Link {link}: {'26.562 GB/s' if state else '<inactive>'}"
        elif flag == "-e" and state:
            yield f"\t Link {link}: CRC Errors: {_or_missing(lambda: field(163, link), 'N/A')}"  # noqa: B023


_AMD_FLAGS = {
    "metric": ("--usage", "--power", "--temperature", "--ecc", "--energy", "--mem-usage"),
    "static": ("--asic", "--bus"),
}


def _amd_sections(smi, gpu, says):
    def measured(key, unit, read):
        value = says.get(key, _or_missing(read, "N/A"))
        return {key: value if value == "N/A" else {"value": value, "unit": unit}}

    def metric(name):
        return lambda: smi.amdsmi_get_gpu_metrics_info(gpu)[name]

    def memory():
        return smi.amdsmi_get_gpu_memory_total(gpu, smi.AmdSmiMemoryType.VRAM) // 2**20

    return {
        "--usage": {"usage": measured("gfx_activity", "%", metric("average_gfx_activity"))},
        "--power": {"power": measured("socket_power", "W", metric("current_socket_power"))},
        "--temperature": {
            "temperature": measured("edge", "C", metric("temperature_edge"))
            | measured("hotspot", "C", metric("temperature_hotspot"))
        },
        "--ecc": {"ecc": {"total_correctable_count": 0, "total_uncorrectable_count": 0}},
        "--energy": {"energy": "N/A"},
        "--mem-usage": {"mem_usage": measured("total_vram", "MB", memory)},
        "--asic": {"asic": {"market_name": smi.amdsmi_get_gpu_asic_info(gpu)["market_name"]}},
        "--bus": {"bus": {"bdf": smi.amdsmi_get_gpu_device_bdf(gpu)}},
    }


def _amd_smi(arguments, settings):
    import amdsmi as smi

    command, *rest = arguments
    flags = [flag for flag in _AMD_FLAGS.get(command, ()) if flag not in settings.get("lacks", ())]
    if "--help" in rest:
        return "\n".join(f"  {flag}    What it shows" for flag in flags)
    asked = [word for word in rest if word.startswith("--") and word not in ("--json", "--gpu")]
    if command == "bad-pages" or {*asked} - {*flags}:
        what = f"Command '{command}'" if command == "bad-pages" else "Parameter"
        error = f"{what} is not supported on the system. Run '--help' for more info."
        return json.dumps({"error": error, "code": -7})
    smi.amdsmi_init()
    handles, rows = smi.amdsmi_get_processor_handles(), []
    for index, position in enumerate(settings.get("lists", range(len(handles)))):
        address = smi.amdsmi_get_gpu_device_bdf(gpu := handles[position])
        if "--gpu" in rest and address not in rest:
            continue
        rows.append(row := {"gpu": index})
        if command == "list":
            row |= {"bdf": address, "uuid": smi.amdsmi_get_gpu_device_uuid(gpu)}
        for flag in asked:
            row |= _amd_sections(smi, gpu, settings["says"])[flag]
    return json.dumps(rows if command == "list" else {"gpu_data": rows}, indent=4)


def _main(program, *arguments):
    settings, log = json.loads(Path(f"{program}.json").read_text()), Path(f"{program}.log")
    is_first = " ".join(arguments) not in log.read_text().splitlines()
    with log.open("a") as file:
        print(*arguments, file=file)
    settings["says"] = settings.get("says", {}) | (
        settings.get("says_once", {}) if is_first else {}
    )
    if settings.get("hangs_on") in arguments:
        time.sleep(600)
    if settings.get("fails_on") in arguments:
        print("Failed to initialize NVML: Driver/library version mismatch")
        sys.exit(18)
    print((_nvidia_smi if program.endswith("nvidia-smi") else _amd_smi)(arguments, settings))


if __name__ == "__main__":
    _main(*sys.argv[1:])
