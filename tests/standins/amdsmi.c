/* A stand-in for libamd_smi.so.
 *
 * Struct layouts change with every ROCm, so none is written here: each answer is bytes that
 * amdsmi.py made with the wrapper's own types, in the file $AMDSMI_STANDIN. Every other symbol
 * that the wrapper resolves is a weak one that says "not supported".
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "slots.h"

typedef struct { volatile uint64_t code, size, calls; char bytes[SLOT_BYTES]; } Slot;
typedef Slot *Gpu;

/* Row 0 is the node, and each later row a processor handle. */
static Slot *node;

static int answer(Gpu gpu, int slot, void *out) {
    gpu[slot].calls++;
    /* The library has these two without asking the GPU. */
    while (gpu[BLOCKED].code && slot != BDF && slot != PARTITION) usleep(1000);
    int code = gpu[EVERY_CALL].code ? gpu[EVERY_CALL].code : gpu[slot].code;
    if (!code && out) memcpy(out, gpu[slot].bytes, gpu[slot].size);
    return code;
}

/* Returns the handle that has this index once those that are HIDDEN are passed over. */
static Gpu listed(uint32_t index) {
    Gpu gpu = node + SLOTS;
    while (gpu[HIDDEN].code || index--) gpu += SLOTS;
    return gpu;
}

int amdsmi_init(uint64_t flags) {
    int file = open(getenv("AMDSMI_STANDIN"), O_RDWR);
    node = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return answer(node, INIT, NULL);
}

int amdsmi_shut_down(void) { return answer(node, SHUT_DOWN, NULL); }

int amdsmi_get_socket_handles(uint32_t *count, void **out) {
    int code = answer(node, COUNT, count);
    for (uint32_t index = 0; out && index < *count; index++) out[index] = listed(index);
    return code;
}

int amdsmi_get_processor_handles(void *socket, uint32_t *count, void **out) {
    *count = 1;
    if (out) *out = socket;
    return 0;
}

int amdsmi_get_gpu_device_uuid(Gpu gpu, unsigned *size, char *out) { return answer(gpu, UUID, out); }
int amdsmi_get_gpu_device_bdf(Gpu gpu, void *out) { return answer(gpu, BDF, out); }
int amdsmi_get_gpu_asic_info(Gpu gpu, void *out) { return answer(gpu, ASIC, out); }
int amdsmi_get_gpu_compute_partition(Gpu gpu, char *out, unsigned size) { return answer(gpu, PARTITION, out); }
int amdsmi_get_gpu_metrics_info(Gpu gpu, void *out) { return answer(gpu, METRICS, out); }
int amdsmi_get_gpu_activity(Gpu gpu, void *out) { return answer(gpu, ACTIVITY, out); }
int amdsmi_get_power_info(Gpu gpu, void *out) { return answer(gpu, POWER, out); }
int amdsmi_get_power_info_v2(Gpu gpu, unsigned sensor, void *out) { return answer(gpu, POWER, out); }
int amdsmi_get_power_cap_info(Gpu gpu, unsigned sensor, void *out) { return answer(gpu, CAP, out); }
int amdsmi_get_pcie_info(Gpu gpu, void *out) { return answer(gpu, PCIE, out); }
int amdsmi_get_gpu_ecc_enabled(Gpu gpu, void *out) { return answer(gpu, ECC_BLOCKS, out); }
int amdsmi_get_gpu_memory_usage(Gpu gpu, int kind, void *out) { return kind ? 2 : answer(gpu, USED, out); }
int amdsmi_get_gpu_memory_total(Gpu gpu, int kind, void *out) { return kind ? 2 : answer(gpu, TOTAL, out); }
int amdsmi_gpu_xgmi_error_status(Gpu gpu, void *out) { return answer(gpu, XGMI_STATUS, out); }
int amdsmi_get_gpu_xgmi_link_status(Gpu gpu, void *out) { return answer(gpu, XGMI_LINKS, out); }
int amdsmi_get_gpu_total_ecc_count(Gpu gpu, void *out) { return answer(gpu, TOTAL_ECC, out); }

int amdsmi_get_energy_count(Gpu gpu, void *ticks, float *microjoules_per_tick, uint64_t *time) {
    *microjoules_per_tick = 15.3, *time = 0;
    return answer(gpu, ENERGY, ticks);
}

/* The answer is an array, whose length is in the slot after its own. */
static int list(Gpu gpu, int slot, uint32_t *count, void *out) {
    return answer(gpu, slot + 1, count) ?: answer(gpu, slot, out);
}

int amdsmi_get_gpu_bad_page_info(Gpu gpu, uint32_t *count, void *out) { return list(gpu, PAGES, count, out); }
int amdsmi_get_gpu_process_list(Gpu gpu, uint32_t *count, void *out) { return list(gpu, PROCESSES, count, out); }
int amdsmi_get_gpu_memory_partition(Gpu gpu, char *out, unsigned size) { return answer(gpu, MEMORY_PARTITION, out); }
int amdsmi_get_gpu_bad_page_threshold(Gpu gpu, void *out) { return answer(gpu, PAGE_LIMIT, out); }
int amdsmi_gpu_validate_ras_eeprom(Gpu gpu) { return answer(gpu, EEPROM, NULL); }
int amdsmi_get_gpu_fan_speed(Gpu gpu, unsigned sensor, void *out) { return answer(gpu, FAN, out); }
int amdsmi_get_gpu_fan_speed_max(Gpu gpu, unsigned sensor, void *out) { return answer(gpu, FAN_MOST, out); }
int amdsmi_get_gpu_driver_info(Gpu gpu, void *out) { return answer(gpu, DRIVER, out); }
int amdsmi_get_gpu_vbios_info(Gpu gpu, void *out) { return answer(gpu, VBIOS, out); }
int amdsmi_get_gpu_pci_throughput(Gpu gpu, void *a, void *b, void *c) { return answer(gpu, SLEEPERS, NULL); }
int amdsmi_get_violation_status(Gpu gpu, void *out) { return answer(gpu, SLEEPERS, NULL); }

int amdsmi_get_lib_version(uint32_t *out) {
    out[0] = LIBRARY_MAJOR, out[1] = LIBRARY_MINOR, out[2] = 0;
    return 0;
}

int amdsmi_get_gpu_board_info(Gpu gpu, void *out) { return answer(gpu, BOARD_INFO, out); }
int amdsmi_init_gpu_event_notification(Gpu gpu) { return answer(gpu, LISTEN, NULL); }

int amdsmi_set_gpu_event_notification_mask(Gpu gpu, uint64_t mask) {
    gpu[LISTEN].size = mask;
    return 0;
}

/* A handle's EVENT slot has an answer while an event waits. Its first member is the handle. */
int amdsmi_get_gpu_event_notification(int milliseconds, uint32_t *count, Gpu *out) {
    uint32_t handles = *(uint32_t *)node[COUNT].bytes;
    for (int round = 0; round < 2; round++) {
        for (uint32_t index = 0; index < handles; index++) {
            Gpu gpu = listed(index);
            if (gpu[EVENT].code) continue;
            memcpy(out, gpu[EVENT].bytes, gpu[EVENT].size);
            *out = gpu, *count = 1, gpu[EVENT].code = 2;
            return 0;
        }
        if (!round) usleep(1000 * milliseconds);
    }
    return 40;
}

int amdsmi_get_gpu_ecc_count(Gpu gpu, uint64_t block, void *out) {
    if (block == 1 || block == 0x80) return answer(gpu, block == 1 ? MEMORY_ECC : XGMI_ECC, out);
    /* Unless its slot has an answer, any other has 100 and 200 more than the number of its bit. */
    ((uint64_t *)out)[0] = 100 + __builtin_ctzll(block), ((uint64_t *)out)[1] = 200 + __builtin_ctzll(block);
    return answer(gpu, OTHER_ECC, out);
}

int amdsmi_get_temp_metric(Gpu gpu, int sensor, int metric, void *out) {
    if (metric == 5 && sensor < 2) return answer(gpu, EDGE_CRITICAL + sensor, out);
    return metric || sensor > 2 ? 2 : answer(gpu, EDGE + sensor, out);
}

int amdsmi_get_clock_info(Gpu gpu, int kind, void *out) {
    return kind == 0 ? answer(gpu, GFX_CLOCK, out) : kind == 4 ? answer(gpu, MEMORY_CLOCK, out) : 2;
}
