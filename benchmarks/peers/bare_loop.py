"""Reads the default fields of every GPU through pynvml ten times a second, and discards them."""

import time

import pynvml as nvml

FIELD_IDS = [3, 4, 29, 30, 38, 45, 52, 59, 82, 83, 94, 142, 143, 144, 145]
FIELD_IDS += [(number, 0xFFFFFFFF) for number in (208, 213, 214, 221)]

nvml.nvmlInit()
handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
due = time.monotonic()
while True:
    for handle in handles:
        use = nvml.nvmlDeviceGetUtilizationRates(handle)
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2)
        values = [
            *(use.gpu, use.memory, memory.used, memory.free, memory.total),
            nvml.nvmlDeviceGetPowerUsage(handle),
            nvml.nvmlDeviceGetEnforcedPowerLimit(handle),
            nvml.nvmlDeviceGetTemperatureV(handle, nvml.NVML_TEMPERATURE_GPU),
            nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM),
            nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_MEM),
            nvml.nvmlDeviceGetCurrentClocksEventReasons(handle),
            nvml.nvmlDeviceGetCurrPcieLinkWidth(handle),
            nvml.nvmlDeviceGetMaxPcieLinkWidth(handle),
        ]
        entries = nvml.nvmlDeviceGetFieldValues(handle, FIELD_IDS)
        values += [entry.value.ullVal for entry in entries if entry.nvmlReturn == 0]
        assert len(values) == 32
    due += 0.1
    time.sleep(max(0.0, due - time.monotonic()))
