/* NVML, with the faults that a test can set. A handle points into `machine`. */
#include "card.h"

enum { NVML_NOT_SUPPORTED = 3, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, NO_FUNCTION = 13, LOST = 15 };
enum { TRUE_FIGURES, ZERO_FIGURES, NO_FIGURES, NO_PROCESSES, NO_LISTS };

typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory2;

API int nvmlInitWithFlags(unsigned flags) { load_cards(); return setting("init_error"); }
API int nvmlShutdown(void) { return OK; }
API const char *nvmlErrorString(int code) { return "an error of the simulated card"; }
API int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.0-simulated"); return OK; }
API int nvmlDeviceGetUUID(Card *card, char *text, unsigned size) { snprintf(text, size, "%s", card->uuid); return OK; }
API int nvmlDeviceGetName(Card *card, char *text, unsigned size) { snprintf(text, size, "Simulated card"); return OK; }
API int nvmlDeviceGetComputeMode(Card *card, int *mode) { *mode = card->mode; return OK; }

static Card *child_of(int parent, unsigned number) {
    for (int index = 0; index < card_count; index++)
        if (machine[index].parent == parent && number-- == 0) return &machine[index];
    return NULL;
}

API int nvmlDeviceGetCount_v2(unsigned *count) {
    for (*count = 0; child_of(-1, *count); ++*count) {}
    return OK;
}

API int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **card) {
    if (setting("forbidden_cards") >> index & 1) return NO_PERMISSION;
    if (setting("lost_cards") >> index & 1) return LOST;
    return (*card = child_of(-1, index)) ? OK : NOT_FOUND;
}

API int nvmlDeviceGetMigMode(Card *card, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return child_of(card - machine, 0) ? OK : NVML_NOT_SUPPORTED;
}

API int nvmlDeviceGetMaxMigDeviceCount(Card *card, unsigned *count) { *count = 7; return OK; }

API int nvmlDeviceGetMigDeviceHandleByIndex(Card *card, unsigned index, Card **slice) {
    return (*slice = child_of(card - machine, index)) ? OK : NOT_FOUND;
}

static int query_error(Card *card) {
    if (setting("mute_cards") >> (card - machine) & 1) return LOST;
    return child_of(card - machine, 0) ? NO_PERMISSION : setting("query_error");
}

/* A card of size 0 has unified memory. */
static int memory_error(Card *card) {
    if (setting("sizes_withheld")) return NO_PERMISSION;
    return card->total ? query_error(card) : NVML_NOT_SUPPORTED;
}

API int nvmlDeviceGetMemoryInfo(Card *card, Memory *memory) {
    u64 used = card_used(card - machine) + card->reserved;
    *memory = (Memory){card->total, card->total - used, used};
    return memory_error(card);
}

API int nvmlDeviceGetMemoryInfo_v2(Card *card, Memory2 *memory) {
    if (setting("old_driver")) return NO_FUNCTION;
    u64 used = card_used(card - machine);
    *memory = (Memory2){memory->version, card->total, card->reserved, card->total - card->reserved - used, used};
    return memory_error(card);
}

static int list(Card *card, int wanted, unsigned *count, Process *out) {
    Process found[MOST_PROCESSES];
    long figures = setting("figures"), error = query_error(card);
    if (error || figures == NO_LISTS) return error ? error : NVML_NOT_SUPPORTED;
    unsigned room = *count;
    *count = figures == NO_PROCESSES ? 0 : holders(card - machine, wanted, found);
    if (*count > room) return TOO_SMALL;
    for (unsigned n = 0; n < *count; n++) {
        out[n] = found[n];
        out[n].pid += setting("pid_offset");
        if (figures != TRUE_FIGURES) out[n].used = figures == ZERO_FIGURES ? 0 : UINT64_MAX;
    }
    return OK;
}

#define LISTS(Kind, wanted) \
    API int nvmlDeviceGet##Kind##RunningProcesses_v2(Card *card, unsigned *count, Process *out) { \
        return list(card, wanted, count, out); \
    } \
    API int nvmlDeviceGet##Kind##RunningProcesses_v3(Card *card, unsigned *count, Process *out) { \
        return setting("old_driver") ? NO_FUNCTION : list(card, wanted, count, out); \
    }
LISTS(Compute, COMPUTE)
LISTS(Graphics, GRAPHICS)
LISTS(MPSCompute, MPS)

/* What only torch and MONAI ask for. */

typedef struct { unsigned pid; u64 used; } OldProcess;

API int nvmlInit(void) { return nvmlInitWithFlags(0); }
API int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
API int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = CUDA_VERSION; return OK; }
API int nvmlDeviceGetCudaComputeCapability(Card *card, int *major, int *minor) { *major = 8, *minor = 6; return OK; }
API int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NVML_NOT_SUPPORTED; }
API int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NVML_NOT_SUPPORTED; }
API int nvmlDeviceGetGpuFabricInfoV(Card *card, char *fabric) { return fabric[28] = 0; /* its state: none */ }

API int nvmlDeviceGetHandleByPciBusId_v2(const char *address, Card **card) {
    unsigned bus;
    return sscanf(address, "%*x:%x", &bus) == 1 ? nvmlDeviceGetHandleByIndex_v2(bus - 1, card) : NOT_FOUND;
}

API int nvmlDeviceGetComputeRunningProcesses(Card *card, unsigned *count, OldProcess *out) {
    Process found[MOST_PROCESSES];
    int error = list(card, COMPUTE, count, found);
    for (unsigned n = 0; !error && n < *count; n++) out[n] = (OldProcess){found[n].pid, found[n].used};
    return error;
}
