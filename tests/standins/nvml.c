/* A stand-in for libnvidia-ml.so.1, with NVML's own signatures, structs and error codes.
 *
 * Its answers come from the file $NVML_STANDIN, which a test maps too and changes while the agent
 * runs. slots.h, written by nvml.py, names the slots, and getters.h has the plain getters of
 * nvml_calls.py. With OLD_DRIVER, newer symbols are missing.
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

typedef struct { volatile uint64_t value, code, type, calls; char text[96]; } Slot;
typedef Slot *Gpu;
typedef struct { volatile uint64_t value, code; } Cell;
/* The answers of a field or call for each link. The last cell is for the scope of all links. */
typedef struct { volatile uint64_t is_used; Cell cells[MAX_LINKS + 1]; } Table;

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
typedef struct { int supported; unsigned count, feature, state; } Licences;
typedef struct { Gpu gpu; uint64_t time; } GpmSample;
typedef struct { unsigned id, code; double value; const char *names[3]; } GpmMetric;
typedef struct { unsigned version, count; GpmSample *older, *newer; GpmMetric metrics[]; } GpmRequest;

/* Row 0 is the node. The GPUs follow, and then seven rows for each one's MIG instances.
 * After the rows come each GPU's tables. */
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

static int text(Gpu gpu, int slot, char *out, unsigned size) {
    CHECK(gpu, slot);
    return snprintf(out, size, "%s", gpu[slot].text) < size ? 0 : 7;
}

static unsigned index_of(Gpu gpu) { return (gpu - node) / SLOTS - 1; }

/* Returns NULL where every scope has the same answer. */
static Table *table_of(Gpu gpu, unsigned number) {
    if (index_of(gpu) >= node[ROWS].value) return NULL;
    Table *table = (Table *)(node + (1 + 8 * node[ROWS].value) * SLOTS) + index_of(gpu) * TABLES + number;
    return table->is_used ? table : NULL;
}

static int scoped(Gpu gpu, unsigned number, unsigned scope, uint64_t *out) {
    Table *table = table_of(gpu, number);
    if (!table) return 3;
    if (scope >= MAX_LINKS && scope != ALL_LINKS) return 2;
    Cell *cell = &table->cells[scope == ALL_LINKS ? MAX_LINKS : scope];
    *out = cell->value;
    return cell->code;
}

/* Returns the GPU that has this index once those that are HIDDEN are passed over. */
static Gpu listed(unsigned index) {
    Gpu gpu = node + SLOTS;
    while (gpu[HIDDEN].value || index--) gpu += SLOTS;
    return gpu;
}

/* Counts, on the node, each call that begins while another of its kind is in progress. */
static inline void begin_exclusive(int *in_progress, int overlaps, unsigned delay_ms) {
    if (__atomic_fetch_add(in_progress, 1, __ATOMIC_SEQ_CST))
        __atomic_fetch_add(&node[overlaps].value, 1, __ATOMIC_SEQ_CST);
    if (delay_ms) usleep(1000 * delay_ms);
}

static inline int end_exclusive(int *in_progress, int code) {
    __atomic_fetch_sub(in_progress, 1, __ATOMIC_SEQ_CST);
    return code;
}

#include "getters.h"
#include "nvml_health.c"
#include "nvml_details.c"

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
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return !snprintf(out, size, "%s", node[DRIVER_VERSION].text); }
int nvmlSystemGetNVMLVersion(char *out, unsigned size) { return !snprintf(out, size, "12.%s", node[DRIVER_VERSION].text); }
int nvmlDeviceGetCount_v2(unsigned *out) { return number(node, COUNT, out); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu *out) {
    /* As when a GPU is removed: those after it are renumbered. */
    if (node[REMOVED].value && index + 1 >= node[REMOVED].value) index++;
    *out = listed(index);
    return enter(*out, HANDLE);
}

int nvmlEventSetCreate(void **out) { return !(*out = node); }

int nvmlEventSetFree(void *set) {
    for (unsigned row = 1; row <= node[ROWS].value; row++) node[row * SLOTS + REGISTERED].value = 0;
    return 0;
}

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
        for (unsigned index = 0; index < node[COUNT].value; index++) {
            Gpu gpu = listed(index);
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
    out->id = gpu[PCI_ID].value;
    out->subsystem = gpu[PCI_SUBSYSTEM].value;
    out->bus = gpu[PCI_BUS].value;
    out->device = gpu[PCI_DEVICE].value;
    return !snprintf(out->bus_id, sizeof out->bus_id, "%08X:%02X:%02X.0", out->domain, out->bus, out->device);
}

int nvmlDeviceGetUtilizationRates(Gpu gpu, Utilization *out) {
    CHECK(gpu, GPU_UTIL);
    out->gpu = reading(gpu, GPU_UTIL, 4);
    if (node[VARY].value && out->gpu > 100) out->gpu = 100;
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
    if (kind == 3) return number(gpu, VIDEO_CLOCK, out);
    return kind == 1 ? number(gpu, SM_CLOCK, out) : kind == 2 ? number(gpu, MEMORY_CLOCK, out) : 3;
}

int nvmlDeviceGetTotalEccErrors(Gpu gpu, unsigned uncorrected, unsigned lifetime, uint64_t *out) {
    if (lifetime) return wide_number(gpu, uncorrected ? LIFETIME_UNCORRECTED : LIFETIME_CORRECTED, out);
    return wide_number(gpu, uncorrected ? ECC_UNCORRECTED : ECC_CORRECTED, out);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu gpu, uint64_t *out) { return wide_number(gpu, REASONS, out); }

int nvmlDeviceGetEncoderUtilization(Gpu gpu, unsigned *out, unsigned *period) { return number(gpu, ENCODER, out); }
int nvmlDeviceGetDecoderUtilization(Gpu gpu, unsigned *out, unsigned *period) { return number(gpu, DECODER, out); }

int nvmlDeviceGetInforomVersion(Gpu gpu, unsigned object, char *out, unsigned size) {
    CHECK(gpu, INFOROM);
    return object > 2 ? 2 : text(gpu, (int[]){INFOROM_OEM, INFOROM_ECC, INFOROM_POWER}[object], out, size);
}

int nvmlDeviceGetTemperatureThreshold(Gpu gpu, unsigned kind, unsigned *out) {
    static const int slots[] = {SHUTDOWN_TEMPERATURE, SLOWDOWN, MAX_MEMORY_TEMPERATURE, MAX_TEMPERATURE};
    return kind > 3 ? 3 : number(gpu, slots[kind], out);
}

/* It sleeps, for as long as PCIE_SLEEPS says. */
int nvmlDeviceGetPcieThroughput(Gpu gpu, unsigned receiving, unsigned *out) {
    gpu[PCIE_SLEEPS].calls++;
    do usleep(20000); while (gpu[PCIE_SLEEPS].value);
    return number(gpu, receiving ? PCIE_RX : PCIE_TX, out);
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
    static int in_progress;
    begin_exclusive(&in_progress, GPM_OVERLAPS, gpu[GPM_DELAY_MS].value);
    int code = enter(gpu, GPM_SAMPLE);
    if (!code) *out = (GpmSample){gpu, microseconds(CLOCK_MONOTONIC)};
    return end_exclusive(&in_progress, code);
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
        Slot *slot = &gpu[FIELD_0 + FIELD_IDS + metric->id % METRIC_IDS];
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

static int is_nvlink5(unsigned id) { return id > 200 && id < 223; }

static int field(Gpu gpu, FieldValue *entry, uint64_t *value) {
    if (entry->id >= FIELD_IDS) return 3;
    Slot *slot = &gpu[FIELD_0 + entry->id];
    slot->calls++;
    entry->type = slot->type;
    if (slot->code) return slot->code;
    uint64_t growth = node[VARY].value ? entry->timestamp % 1000000000000 : 0;
    int is_traffic = entry->id >= 138 && entry->id <= 141;
    if (table_of(gpu, entry->id)) {
        int code = scoped(gpu, entry->id, entry->scope, value);
        if (is_traffic) *value += entry->scope == ALL_LINKS ? growth : growth / 18;
        return code;
    }
    *value = slot->value + (is_traffic ? growth : entry->id == 83 ? growth * 6 / 10 : 0);
    /* Without a table, link n has a tenth of the slot's value, and n more. */
    int is_of_link = is_traffic || (entry->id >= 161 && entry->id <= 163) || is_nvlink5(entry->id);
    if (is_of_link && entry->scope != ALL_LINKS) *value = *value / 10 + entry->scope;
    return 0;
}

static int field_values(Gpu gpu, int count, FieldValue *entries) {
    CHECK(gpu, BATCH);
    int has_corrected_ecc = 0, has_nvlink5 = 0;
    for (FieldValue *entry = entries; entry < entries + count; entry++)
        has_corrected_ecc |= entry->id == 3, has_nvlink5 |= is_nvlink5(entry->id);
    if (has_corrected_ecc && has_nvlink5) CHECK(gpu, MIXED_BATCH);
    uint64_t now = microseconds(CLOCK_REALTIME), value = 0;
    for (FieldValue *entry = entries; entry < entries + count; entry++) {
        entry->timestamp = now;
        entry->code = field(gpu, entry, &value);
        /* What NVML does not fill is garbage. */
        memset(&entry->value, 0xAB, sizeof entry->value);
        if (entry->code) continue;
        if (entry->type == 0) entry->value.d = value;
        else if (entry->type == 1 || entry->type == 5) entry->value.u32 = value;
        else entry->value.u64 = value;
        if (entry->type == INTEGER_MARKED_AS_DOUBLE) entry->type = 0;
    }
    return 0;
}

int nvmlDeviceGetFieldValues(Gpu gpu, int count, FieldValue *entries) {
    static int in_progress;
    begin_exclusive(&in_progress, BATCH_OVERLAPS, gpu[BATCH_DELAY_MS].value);
    return end_exclusive(&in_progress, field_values(gpu, count, entries));
}
#endif
