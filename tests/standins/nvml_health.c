/* The NVML stand-in's calls about NVLink, the fabric and worn memory. nvml.c includes this file. */

typedef struct { char cluster[16]; unsigned status, clique; char state; } FabricV1;
typedef struct { unsigned version; char cluster[16]; unsigned status, clique; char state; unsigned health; } FabricV2;
typedef struct { FabricV2 v2; unsigned char summary; } FabricV3;
typedef struct { unsigned version; uint64_t parity, other_counts[10]; unsigned threshold_exceeded; } SramStatus;
typedef struct { unsigned version, channel, tpc; } RepairStatus;
typedef struct { unsigned version, flag; } VersionedFlag;
typedef struct { unsigned version; int celsius; } Margin;

enum { STATE_TABLE = FIELD_IDS, REMOTE_TABLE, ERROR_TABLES };

#define LINK_ANSWER(slot, table) do { \
        CHECK(gpu, slot); \
        uint64_t value; \
        int code = link < MAX_LINKS ? scoped(gpu, table, link, &value) : 2; \
        if (!code) *out = value; \
        return code; \
    } while (0)

int nvmlDeviceGetNvLinkState(Gpu gpu, unsigned link, unsigned *out) { LINK_ANSWER(LINKS_UP, STATE_TABLE); }
int nvmlDeviceGetNvLinkRemoteDeviceType(Gpu gpu, unsigned link, unsigned *out) { LINK_ANSWER(LINK_REMOTE, REMOTE_TABLE); }

int nvmlDeviceGetNvLinkErrorCounter(Gpu gpu, unsigned link, unsigned counter, uint64_t *out) {
    if (counter > 4) return 2;
    LINK_ANSWER(LINK_ERRORS, ERROR_TABLES + counter);
}

int nvmlDeviceValidateInforom(Gpu gpu) { return enter(gpu, VALIDATE_INFOROM); }

#ifndef OLD_DRIVER
#define IS_VERSION(out, number, type) (*(unsigned *)(out) == (number##u << 24 | sizeof(type)))

int nvmlDeviceGetGpuFabricInfo(Gpu gpu, FabricV1 *out) {
    CHECK(gpu, FABRIC_STATE);
    *out = (FabricV1){{0}, gpu[FABRIC_STATUS].value, gpu[FABRIC_CLIQUE].value, gpu[FABRIC_STATE].value};
    return 0;
}

int nvmlDeviceGetGpuFabricInfoV(Gpu gpu, FabricV3 *out) {
    int is_v3 = IS_VERSION(out, 3, FabricV3);
    if (!is_v3 && !IS_VERSION(out, 2, FabricV2)) return 25;
    CHECK(gpu, FABRIC_HEALTH);
    if (is_v3) CHECK(gpu, FABRIC_SUMMARY);
    CHECK(gpu, FABRIC_STATE);
    out->v2.state = gpu[FABRIC_STATE].value;
    out->v2.status = gpu[FABRIC_STATUS].value;
    out->v2.clique = gpu[FABRIC_CLIQUE].value;
    out->v2.health = gpu[FABRIC_HEALTH].value;
    if (is_v3) out->summary = gpu[FABRIC_SUMMARY].value;
    return 0;
}

int nvmlDeviceGetSramEccErrorStatus(Gpu gpu, SramStatus *out) {
    if (!IS_VERSION(out, 1, SramStatus)) return 25;
    CHECK(gpu, SRAM_THRESHOLD);
    *out = (SramStatus){out->version, gpu[SRAM_PARITY].value, {0}, gpu[SRAM_THRESHOLD].value};
    return 0;
}

int nvmlDeviceGetRepairStatus(Gpu gpu, RepairStatus *out) {
    if (!IS_VERSION(out, 1, RepairStatus)) return 25;
    CHECK(gpu, CHANNEL_REPAIR);
    out->channel = gpu[CHANNEL_REPAIR].value, out->tpc = gpu[TPC_REPAIR].value;
    return 0;
}

int nvmlDeviceGetUnrepairableMemoryFlag_v1(Gpu gpu, VersionedFlag *out) {
    return IS_VERSION(out, 1, VersionedFlag) ? number(gpu, UNREPAIRABLE, &out->flag) : 25;
}

int nvmlDeviceGetMarginTemperature(Gpu gpu, Margin *out) {
    if (!IS_VERSION(out, 1, Margin)) return 25;
    CHECK(gpu, MARGIN);
    out->celsius = gpu[MARGIN].value;
    return 0;
}
#endif
