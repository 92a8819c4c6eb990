/* A stand-in for libnvidia-ml.so.1, with NVML's own signatures, structs and error codes.
 *
 * Its answers come from the file $NVML_STANDIN, which a test maps too and changes while the agent
 * runs. slots.h, written by nvml.py, names the slots. With OLD_DRIVER, newer symbols are missing.
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "slots.h"

typedef struct { volatile uint64_t value, code, type, calls; } Slot;
typedef Slot *Gpu;

typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { uint64_t total, free, used; } Memory;
typedef struct { unsigned version; uint64_t total, reserved, free, used; } MemoryV2;
typedef struct { unsigned version, sensor; int celsius; } Temperature;
typedef struct { Gpu gpu; uint64_t type, data; unsigned gpu_instance, compute_instance; } EventData;
typedef struct {
    unsigned id, scope;
    int64_t timestamp, latency;
    unsigned type, code;
    union { double d; unsigned u32; uint64_t u64; } value;
} FieldValue;

/* Row 0 is the node, and each later row a GPU. */
static Slot *node;

#define CHECK(gpu, slot) do { int code = enter(gpu, slot); if (code) return code; } while (0)

static int enter(Gpu gpu, int slot) {
    gpu[slot].calls++;
    if (gpu[CRASH].value) abort();
    if (gpu[DEAD_FOR].value == getpid()) return 15;
    while (gpu[BLOCKED].value) usleep(1000);
    if (slot == POWER && gpu[DELAY_MS].value) usleep(1000 * gpu[DELAY_MS].value);
    return gpu[EVERY_CALL].code ? gpu[EVERY_CALL].code : gpu[slot].code;
}

/* With VARY, readings change from call to call as a busy GPU's do. */
static uint64_t reading(Gpu gpu, int slot, unsigned spread) {
    return gpu[slot].value + (node[VARY].value ? (unsigned)rand() % spread : 0);
}

static int number(Gpu gpu, int slot, unsigned *out) {
    CHECK(gpu, slot);
    *out = gpu[slot].value;
    return 0;
}

static int wide_number(Gpu gpu, int slot, uint64_t *out) {
    CHECK(gpu, slot);
    *out = gpu[slot].value;
    return 0;
}

int nvmlInitWithFlags(unsigned flags) {
    int file = open(getenv("NVML_STANDIN"), O_RDWR);
    node = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (node[CHATTER].value && write(1, "a vendor library talks\n", 23) < 0) return 999;
    return enter(node, INIT);
}

int nvmlShutdown(void) { return enter(node, SHUTDOWN); }
const char *nvmlErrorString(int code) { return "an error of the stand-in"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return !snprintf(out, size, "570.1"); }
int nvmlSystemGetNVMLVersion(char *out, unsigned size) { return !snprintf(out, size, "12.570.1"); }
int nvmlDeviceGetCount_v2(unsigned *out) { return number(node, COUNT, out); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu *out) {
    /* As when a GPU is removed: those after it are renumbered. */
    if (node[REMOVED].value && index + 1 >= node[REMOVED].value) index++;
    *out = node + (index + 1) * SLOTS;
    return enter(*out, HANDLE);
}

static unsigned index_of(Gpu gpu) { return (gpu - node) / SLOTS - 1; }

int nvmlDeviceGetUUID(Gpu gpu, char *out, unsigned size) {
    CHECK(gpu, UUID);
    return !snprintf(out, size, "GPU-5b4e0000-1111-2222-3333-%012x", index_of(gpu));
}

int nvmlDeviceGetName(Gpu gpu, char *out, unsigned size) {
    CHECK(gpu, NAME);
    return !snprintf(out, size, "NVIDIA H100 80GB HBM3");
}

int nvmlDeviceGetSerial(Gpu gpu, char *out, unsigned size) {
    CHECK(gpu, SERIAL);
    return !snprintf(out, size, "165012400000%u", index_of(gpu));
}

int nvmlEventSetCreate(void **out) { return !(*out = node); }

int nvmlEventSetFree(void *set) {
    for (unsigned row = 1; row <= node[COUNT].value; row++) node[row * SLOTS + REGISTERED].value = 0;
    return 0;
}

int nvmlDeviceGetSupportedEventTypes(Gpu gpu, uint64_t *out) { return wide_number(gpu, EVENT_TYPES, out); }

int nvmlDeviceRegisterEvents(Gpu gpu, uint64_t types, void *set) {
    CHECK(gpu, REGISTERED);
    if (set != node) return 2;
    if (types & ~gpu[EVENT_TYPES].value) return 3;
    gpu[REGISTERED].value = types;
    return 0;
}

/* A GPU's EVENT slot holds the event, and in `calls` how often it is still to come. */
int nvmlEventSetWait_v2(void *set, EventData *out, unsigned milliseconds) {
    CHECK(node, EVENT_WAIT);
    /* A benchmark's wait is one sleep, as a real driver's is. */
    unsigned step = node[VARY].value ? milliseconds : 5;
    for (unsigned waited = 0; waited < milliseconds; waited += step) {
        for (Gpu gpu = node + SLOTS; index_of(gpu) < node[COUNT].value; gpu += SLOTS) {
            Slot *event = &gpu[EVENT];
            if (gpu[REGISTERED].value && gpu[EVERY_CALL].code) return gpu[EVERY_CALL].code;
            if (!event->calls) continue;
            *out = (EventData){gpu, event->type, event->value, event->code, 0xFFFFFFFF};
            event->calls--;
            if (out->type & gpu[REGISTERED].value) return 0;
        }
        usleep(1000 * step);
    }
    return 10;
}

int nvmlDeviceGetPciInfo_v3(Gpu gpu, Pci *out) {
    CHECK(gpu, PCI);
    out->domain = gpu[PCI].value;
    out->bus = 0x1A + index_of(gpu);
    return !snprintf(out->bus_id, sizeof out->bus_id, "%08X:%02X:00.0", out->domain, out->bus);
}

int nvmlDeviceGetUtilizationRates(Gpu gpu, Utilization *out) {
    CHECK(gpu, GPU_UTIL);
    out->gpu = reading(gpu, GPU_UTIL, 4);
    out->memory = reading(gpu, MEMORY_UTIL, 20);
    return 0;
}

int nvmlDeviceGetMemoryInfo(Gpu gpu, Memory *out) {
    CHECK(gpu, MEMORY_TOTAL);
    out->total = gpu[MEMORY_TOTAL].value;
    out->used = gpu[MEMORY_USED].value + gpu[MEMORY_RESERVED].value;
    out->free = out->total - out->used;
    return 0;
}

int nvmlDeviceGetPowerUsage(Gpu gpu, unsigned *out) {
    CHECK(gpu, POWER);
    *out = reading(gpu, POWER, 50000);
    return 0;
}

int nvmlDeviceGetTemperature(Gpu gpu, unsigned sensor, unsigned *out) {
    return sensor ? 2 : number(gpu, TEMPERATURE, out);
}

int nvmlDeviceGetClockInfo(Gpu gpu, unsigned kind, unsigned *out) {
    return kind == 1 ? number(gpu, SM_CLOCK, out) : kind == 2 ? number(gpu, MEMORY_CLOCK, out) : 3;
}

int nvmlDeviceGetTotalEccErrors(Gpu gpu, unsigned uncorrected, unsigned lifetime, uint64_t *out) {
    return lifetime ? 3 : wide_number(gpu, uncorrected ? ECC_UNCORRECTED : ECC_CORRECTED, out);
}

int nvmlDeviceGetRemappedRows(Gpu gpu, unsigned *cor, unsigned *unc, unsigned *pending, unsigned *failed) {
    CHECK(gpu, REMAPPED);
    *cor = gpu[REMAPPED].value, *unc = *cor + 1, *pending = 1, *failed = 0;
    return 0;
}

int nvmlDeviceGetEnforcedPowerLimit(Gpu gpu, unsigned *out) { return number(gpu, POWER_LIMIT, out); }
int nvmlDeviceGetCurrPcieLinkWidth(Gpu gpu, unsigned *out) { return number(gpu, WIDTH, out); }
int nvmlDeviceGetMaxPcieLinkWidth(Gpu gpu, unsigned *out) { return number(gpu, MAX_WIDTH, out); }
int nvmlDeviceGetPcieReplayCounter(Gpu gpu, unsigned *out) { return number(gpu, REPLAYS, out); }
int nvmlDeviceGetTotalEnergyConsumption(Gpu gpu, uint64_t *out) { return wide_number(gpu, ENERGY, out); }
int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu gpu, uint64_t *out) { return wide_number(gpu, REASONS, out); }

#ifndef OLD_DRIVER
int nvmlDeviceGetCurrentClocksEventReasons(Gpu gpu, uint64_t *out) { return wide_number(gpu, REASONS, out); }

int nvmlDeviceGetTemperatureV(Gpu gpu, Temperature *out) {
    if (out->version != (1u << 24 | sizeof *out)) return 25;
    CHECK(gpu, TEMPERATURE);
    out->celsius = reading(gpu, TEMPERATURE, 3);
    return 0;
}

int nvmlDeviceGetMemoryInfo_v2(Gpu gpu, MemoryV2 *out) {
    if (out->version != (2u << 24 | sizeof *out)) return 25;
    CHECK(gpu, MEMORY_TOTAL);
    out->total = gpu[MEMORY_TOTAL].value;
    out->used = gpu[MEMORY_USED].value;
    out->reserved = gpu[MEMORY_RESERVED].value;
    out->free = out->total - out->used - out->reserved;
    return 0;
}

int nvmlDeviceGetFieldValues(Gpu gpu, int count, FieldValue *entries) {
    CHECK(gpu, BATCH);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    for (FieldValue *entry = entries; entry < entries + count; entry++) {
        Slot *slot = &gpu[FIELD_0 + entry->id % 256];
        slot->calls++;
        entry->timestamp = now.tv_sec * 1000000LL + now.tv_nsec / 1000;
        entry->code = slot->code;
        entry->type = slot->type;
        /* What NVML does not fill is garbage. */
        memset(&entry->value, 0xAB, sizeof entry->value);
        if (entry->code) continue;
        uint64_t value = slot->value;
        /* An NVLink5 counter is link 0's alone unless all links are asked for. */
        if (entry->id > 200 && entry->scope != 0xFFFFFFFF) value = 0;
        if (entry->id == 83 && node[VARY].value) value += entry->timestamp % 1000000000000 * 6 / 10;
        if (entry->type == 0) entry->value.d = value;
        else if (entry->type == 1) entry->value.u32 = value;
        else entry->value.u64 = value;
    }
    return 0;
}
#endif
