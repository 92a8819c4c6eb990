/* The NVML stand-in's calls of nvml_details.py. nvml.c includes this file. */

typedef struct { uint64_t total, free, used; } Bar1;
typedef struct { unsigned environment, feature, developer_tools; } ConfidentialState;
typedef struct { unsigned version; char guid[16], serial[16]; unsigned char codes[5]; } Platform;

int nvmlDeviceGetMaxClockInfo(Gpu gpu, unsigned kind, unsigned *out) {
    return kind > 3 ? 2 : number(gpu, MAX_CLOCK_0 + kind, out);
}

int nvmlDeviceGetApplicationsClock(Gpu gpu, unsigned kind, unsigned *out) {
    return kind > 3 ? 2 : number(gpu, APPLICATION_CLOCK_0 + kind, out);
}

int nvmlDeviceGetBAR1MemoryInfo(Gpu gpu, Bar1 *out) {
    CHECK(gpu, BAR1_TOTAL);
    *out = (Bar1){gpu[BAR1_TOTAL].value, gpu[BAR1_TOTAL].value - gpu[BAR1_USED].value, gpu[BAR1_USED].value};
    return 0;
}

int nvmlDeviceGetRowRemapperHistogram(Gpu gpu, unsigned *out) {
    CHECK(gpu, BANKS_MAX);
    for (int level = 0; level < 5; level++) out[level] = gpu[BANKS_MAX + level].value;
    return 0;
}

int nvmlDeviceGetMemoryErrorCounter(Gpu gpu, unsigned kind, unsigned span, unsigned where, uint64_t *out) {
    if (kind > 1 || span > 1 || where > 7) return 2;
    return where < 5 ? 3 : wide_number(gpu, ECC_AT_0_0_5 + 6 * kind + 3 * span + where - 5, out);
}

static int affinity(Gpu gpu, int slot, unsigned size, uint64_t *out) {
    CHECK(gpu, slot);
    for (unsigned word = 0; word < size; word++) out[word] = word < 4 ? gpu[slot + word].value : 0;
    return 0;
}

int nvmlDeviceGetCpuAffinity(Gpu gpu, unsigned size, uint64_t *out) { return affinity(gpu, CPU_AFFINITY_0, size, out); }

int nvmlDeviceGetMemoryAffinity(Gpu gpu, unsigned size, uint64_t *out, unsigned scope) {
    return scope > 1 ? 2 : affinity(gpu, MEMORY_AFFINITY_0, size, out);
}

/* The first GPU holds the node's answers, but its own hangs and crashes are not the node's. */
static int of_the_node(int slot, unsigned *out) {
    *out = node[SLOTS + slot].value;
    return node[SLOTS + slot].code;
}

int nvmlSystemGetCudaDriverVersion_v2(unsigned *out) { return of_the_node(CUDA_VERSION, out); }

#ifndef OLD_DRIVER
int nvmlSystemGetConfComputeState(ConfidentialState *out) { return of_the_node(CONFIDENTIAL_COMPUTING, &out->feature); }

int nvmlDeviceGetPlatformInfo(Gpu gpu, Platform *out) {
    if (!IS_VERSION(out, 2, Platform)) return 25;
    CHECK(gpu, PLATFORM_CHASSISSERIALNUMBER);
    uint64_t guid = gpu[PLATFORM_IBGUID].value;
    memcpy(out->guid, &guid, sizeof guid);
    memcpy(out->serial, gpu[PLATFORM_CHASSISSERIALNUMBER].text, sizeof out->serial);
    for (int at = 0; at < 5; at++) out->codes[at] = gpu[PLATFORM_SLOTNUMBER + at].value;
    return 0;
}
#endif
