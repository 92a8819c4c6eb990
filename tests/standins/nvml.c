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

typedef struct { unsigned pid; uint64_t memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned pid; uint64_t time; unsigned sm, memory, encoder, decoder; } ProcessUse;
typedef struct { unsigned version; char cluster[16]; unsigned status, clique; char state; unsigned health; } Fabric;
typedef struct { int supported; unsigned count, feature, state; } Licences;
typedef struct { Gpu gpu; uint64_t time; } GpmSample;
typedef struct { unsigned id, code; double value; const char *names[3]; } GpmMetric;
typedef struct { unsigned version, count; GpmSample *older, *newer; GpmMetric metrics[]; } GpmRequest;

/* Row 0 is the node. The GPUs follow, and then seven rows for each one's MIG instances. */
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

static int text(Gpu gpu, int slot, char *out, unsigned size, const char *words) {
    CHECK(gpu, slot);
    return !snprintf(out, size, "%s", words);
}

static uint64_t microseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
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
    const char *kind = index_of(gpu) < node[ROWS].value ? "GPU" : "MIG";
    return !snprintf(out, size, "%s-5b4e0000-1111-2222-3333-%012x", kind, index_of(gpu));
}

int nvmlDeviceGetName(Gpu gpu, char *out, unsigned size) {
    static const char *names[] = {MODELS};
    return text(gpu, NAME, out, size, names[gpu[NAME].value]);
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
    out->id = 0x233010DE;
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

int nvmlDeviceGetPowerManagementLimit(Gpu gpu, unsigned *out) { return number(gpu, SET_LIMIT, out); }
int nvmlDeviceGetCurrPcieLinkGeneration(Gpu gpu, unsigned *out) { return number(gpu, GENERATION, out); }
int nvmlDeviceGetFanSpeed(Gpu gpu, unsigned *out) { return number(gpu, FAN, out); }
int nvmlDeviceGetPerformanceState(Gpu gpu, unsigned *out) { return number(gpu, PSTATE, out); }
int nvmlDeviceGetBrand(Gpu gpu, unsigned *out) { return number(gpu, BRAND, out); }
int nvmlDeviceGetEncoderUtilization(Gpu gpu, unsigned *out, unsigned *period) { return number(gpu, ENCODER, out); }
int nvmlDeviceGetDecoderUtilization(Gpu gpu, unsigned *out, unsigned *period) { return number(gpu, DECODER, out); }
int nvmlDeviceGetVbiosVersion(Gpu gpu, char *out, unsigned size) { return text(gpu, VBIOS, out, size, "96.00.A5.00.01"); }
int nvmlDeviceGetInforomImageVersion(Gpu gpu, char *out, unsigned size) { return text(gpu, INFOROM, out, size, "G520.0200.00.05"); }

int nvmlDeviceGetInforomVersion(Gpu gpu, unsigned object, char *out, unsigned size) {
    return object > 2 ? 2 : text(gpu, INFOROM, out, size, (const char *[]){"2.1", "7.16", "1.3"}[object]);
}

int nvmlDeviceGetTemperatureThreshold(Gpu gpu, unsigned kind, unsigned *out) {
    return kind == 1 ? number(gpu, SLOWDOWN, out) : 3;
}

/* It sleeps, for as long as PCIE_SLEEPS says. */
int nvmlDeviceGetPcieThroughput(Gpu gpu, unsigned receiving, unsigned *out) {
    gpu[PCIE_SLEEPS].calls++;
    do usleep(20000); while (gpu[PCIE_SLEEPS].value);
    return number(gpu, receiving ? PCIE_RX : PCIE_TX, out);
}

/* The slot has a bit for each link that is up. */
int nvmlDeviceGetNvLinkState(Gpu gpu, unsigned link, unsigned *out) {
    CHECK(gpu, LINKS_UP);
    *out = gpu[LINKS_UP].value >> link & 1;
    return 0;
}

/* A process's slot has its pid as `type`, its load as `calls`, and for a graphics one a `code`. */
static int processes(Gpu gpu, int graphics, unsigned *count, Process *out) {
    CHECK(gpu, PROCESSES);
    unsigned room = *count;
    *count = 0;
    for (Slot *slot = &gpu[PROCESS_0]; slot <= &gpu[PROCESS_3]; slot++) {
        if (!slot->type || (graphics ? !slot->code : slot->code == 1)) continue;
        if (*count < room) out[*count] = (Process){slot->type, slot->value, 0xFFFFFFFF, 0xFFFFFFFF};
        ++*count;
    }
    return *count > room ? 7 : 0;
}

int nvmlDeviceGetComputeRunningProcesses_v2(Gpu gpu, unsigned *count, Process *out) { return processes(gpu, 0, count, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v2(Gpu gpu, unsigned *count, Process *out) { return processes(gpu, 1, count, out); }

/* PROCESS_USE's value is added to each pid, as by a driver that numbers them in another namespace. */
int nvmlDeviceGetProcessUtilization(Gpu gpu, ProcessUse *out, unsigned *count, uint64_t since) {
    CHECK(gpu, PROCESS_USE);
    unsigned found = 0;
    for (Slot *slot = &gpu[PROCESS_0]; slot <= &gpu[PROCESS_3]; slot++) {
        if (!slot->type || !slot->calls) continue;
        unsigned pid = slot->type + gpu[PROCESS_USE].value;
        if (out) out[found] = (ProcessUse){pid, microseconds(CLOCK_MONOTONIC), slot->calls, slot->calls / 2};
        found++;
    }
    *count = out ? found : 4;
    return !found ? 6 : out ? 0 : 7;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu gpu, unsigned *count, Process *out) { return processes(gpu, 0, count, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(Gpu gpu, unsigned *count, Process *out) { return processes(gpu, 1, count, out); }

int nvmlDeviceGetGpuFabricInfoV(Gpu gpu, Fabric *out) {
    if (out->version != (2u << 24 | sizeof *out)) return 25;
    CHECK(gpu, FABRIC_STATE);
    out->state = gpu[FABRIC_STATE].value, out->status = gpu[FABRIC_STATUS].value, out->health = 0xAA;
    return 0;
}

int nvmlDeviceGetGridLicensableFeatures_v4(Gpu gpu, Licences *out) {
    CHECK(gpu, LICENSED);
    *out = (Licences){1, 1, 1, gpu[LICENSED].value};
    return 0;
}

/* An instance's row is in use while its GPU_INSTANCE is not 0. */
static Gpu instance(Gpu gpu, unsigned slot) { return node + (1 + node[ROWS].value + 7 * index_of(gpu) + slot) * SLOTS; }

int nvmlDeviceGetMigMode(Gpu gpu, unsigned *now, unsigned *pending) { return *pending = 0, number(gpu, MIG, now); }
int nvmlDeviceGetMaxMigDeviceCount(Gpu gpu, unsigned *out) { return *out = 7, enter(gpu, MIG); }
int nvmlDeviceGetGpuInstanceId(Gpu mig, unsigned *out) { return number(mig, GPU_INSTANCE, out); }
int nvmlDeviceGetComputeInstanceId(Gpu mig, unsigned *out) { return number(mig, COMPUTE_INSTANCE, out); }
int nvmlDeviceGetAttributes_v2(Gpu mig, unsigned *out) { return number(mig, SMS, out); }

int nvmlDeviceGetMigDeviceHandleByIndex(Gpu gpu, unsigned slot, Gpu *out) {
    CHECK(gpu, MIG);
    *out = instance(gpu, slot);
    return (*out)[GPU_INSTANCE].value ? 0 : 6;
}

int nvmlGpmQueryDeviceSupport(Gpu gpu, unsigned *out) { return out[0] != 1 ? 25 : number(gpu, GPM, &out[1]); }

int nvmlGpmSampleAlloc(GpmSample **out) {
    node[GPM_BUFFERS].value++;
    return !(*out = calloc(1, sizeof **out));
}

int nvmlGpmSampleFree(GpmSample *sample) {
    node[GPM_BUFFERS].value--;
    free(sample);
    return 0;
}

int nvmlGpmSampleGet(Gpu gpu, GpmSample *out) {
    CHECK(gpu, GPM_SAMPLE);
    *out = (GpmSample){gpu, microseconds(CLOCK_MONOTONIC)};
    return 0;
}

int nvmlGpmMigSampleGet(Gpu gpu, unsigned id, GpmSample *out) {
    if (!gpu[GPM].value) return 3;
    for (unsigned slot = 0; slot < 7; slot++)
        if (instance(gpu, slot)[GPU_INSTANCE].value == id) return nvmlGpmSampleGet(instance(gpu, slot), out);
    return 6;
}

/* A metric's slot has its value in thousandths, and as `type` the end of its last span. */
int nvmlGpmMetricsGet(GpmRequest *request) {
    Gpu gpu = request->newer->gpu;
    if (request->version != 1 || !gpu || gpu != request->older->gpu) return 2;
    if (request->newer->time <= request->older->time + 100000) return gpu[GPM_TOO_SOON].calls++, 2;
    for (GpmMetric *metric = request->metrics; metric < request->metrics + request->count; metric++) {
        Slot *slot = &gpu[FIELD_0 + 256 + metric->id % 64];
        if (slot->type && slot->type != request->older->time) gpu[GPM_GAPS].calls++;
        slot->calls++, slot->type = request->newer->time;
        metric->code = slot->code;
        metric->value = slot->value == UINT64_MAX ? 0.0 / 0.0 : slot->value / 1000.0;
    }
    return 0;
}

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
    uint64_t now = microseconds(CLOCK_REALTIME);
    for (FieldValue *entry = entries; entry < entries + count; entry++) {
        Slot *slot = &gpu[FIELD_0 + entry->id % 256];
        slot->calls++;
        entry->timestamp = now;
        entry->code = slot->code;
        entry->type = slot->type;
        /* What NVML does not fill is garbage. */
        memset(&entry->value, 0xAB, sizeof entry->value);
        if (entry->code) continue;
        uint64_t value = slot->value;
        /* These are one link's unless all links are asked for. Link n has a tenth, and n more. */
        int is_of_link = (entry->id >= 138 && entry->id <= 141) || (entry->id >= 161 && entry->id <= 163);
        if (entry->id >= 138 && entry->id <= 139 && node[VARY].value) value += now % 1000000000000;
        if ((is_of_link || (entry->id > 200 && entry->id < 223)) && entry->scope != 0xFFFFFFFF)
            value = value / 10 + entry->scope;
        if (entry->id == 83 && node[VARY].value) value += entry->timestamp % 1000000000000 * 6 / 10;
        if (entry->type == 0) entry->value.d = value;
        else if (entry->type == 1) entry->value.u32 = value;
        else entry->value.u64 = value;
    }
    return 0;
}
#endif
