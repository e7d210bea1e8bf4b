/* A stand-in for libnvidia-ml.so.1. Its machine is the folder $STAND_IN_GPUS:
 *
 *   cards            a line each: uuid, total, reserved, compute mode, index of the parent if a MIG slice, else -1
 *   settings/NAME    one number each, read on every call
 *   held/CARD.PID    bytes, and the lists (1 compute, 2 graphics, 4 MPS, 8 even once dead) that the process is in
 */
#include <dirent.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, NOT_SUPPORTED = 3, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, NO_FUNCTION = 13, LOST = 15 };
enum { COMPUTE = 1, GRAPHICS = 2, MPS = 4, EVEN_DEAD = 8, MOST = 256 };
enum { TRUE_FIGURES, ZERO_FIGURES, NO_FIGURES, NO_PROCESSES, NO_LISTS };

typedef unsigned long long u64;
typedef struct { char uuid[96]; u64 total, reserved; int mode, parent; } Card;
typedef struct { unsigned pid; u64 used; unsigned instance, compute_instance; } Process;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory2;

static Card cards[32];
static int card_count;

static FILE *open_in_machine(const char *folder, const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s/%s", getenv("STAND_IN_GPUS"), folder, name);
    return fopen(path, mode);
}

static long setting(const char *name) {
    long value = 0;
    FILE *file = open_in_machine("settings", name, "r");
    if (file) {
        if (fscanf(file, "%ld", &value) != 1) value = 0;
        fclose(file);
    }
    return value;
}

static void load_cards(void) {
    FILE *file = card_count ? NULL : open_in_machine(".", "cards", "r");
    if (!file) return;
    for (Card *c = cards; fscanf(file, "%95s %llu %llu %d %d", c->uuid, &c->total, &c->reserved, &c->mode, &c->parent) == 5; c++)
        card_count++;
    fclose(file);
}

static int is_alive(unsigned pid) {
    char path[64], line[1024] = "";
    snprintf(path, sizeof path, "/proc/%u/stat", pid);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    char *end = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    return end && end[2] != 'Z';
}

static unsigned holders(Card *card, int wanted, Process *found) {
    char path[4096];
    snprintf(path, sizeof path, "%s/held", getenv("STAND_IN_GPUS"));
    DIR *folder = opendir(path);
    unsigned count = 0, pid;
    int index, lists;
    u64 used;
    for (struct dirent *entry; folder && count < MOST && (entry = readdir(folder));) {
        if (sscanf(entry->d_name, "%d.%u", &index, &pid) != 2 || index != card - cards) continue;
        FILE *file = open_in_machine("held", entry->d_name, "r");
        if (!file) continue;
        if (fscanf(file, "%llu %d", &used, &lists) == 2 && (lists & wanted) && ((lists & EVEN_DEAD) || is_alive(pid)))
            found[count++] = (Process){pid, used, -1, -1};
        fclose(file);
    }
    if (folder) closedir(folder);
    return count;
}

static u64 used_on(Card *card) {
    Process found[MOST];
    u64 used = 0;
    for (unsigned n = holders(card, COMPUTE | GRAPHICS | MPS, found); n--;) used += found[n].used;
    return used < card->total - card->reserved ? used : card->total - card->reserved;
}

/* What a trial calls in place of cudaMalloc: this process now holds `bytes` on its visible card `ordinal`. */
int standInHold(int ordinal, u64 bytes, int lists) {
    load_cards();
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    while (visible && ordinal--) visible = strchr(visible, ',') ? strchr(visible, ',') + 1 : NULL;
    for (int index = 0; visible && index < card_count; index++) {
        if (strncmp(visible, cards[index].uuid, strlen(cards[index].uuid))) continue;
        char draft[4096], path[4096];
        snprintf(draft, sizeof draft, "%s/held/draft%d", getenv("STAND_IN_GPUS"), getpid());
        snprintf(path, sizeof path, "%s/held/%d.%d", getenv("STAND_IN_GPUS"), index, getpid());
        FILE *file = fopen(draft, "w");
        fprintf(file, "%llu %d", bytes, lists);
        fclose(file);
        return rename(draft, path);
    }
    return NOT_FOUND;
}

/* The part of libcuda.so.1 that makes a context. */
int cuInit(unsigned flags) { return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return standInHold(device, 300 << 20, COMPUTE); }

int nvmlInitWithFlags(unsigned flags) { load_cards(); return setting("init_error"); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "stand-in"); return OK; }
int nvmlDeviceGetUUID(Card *card, char *text, unsigned size) { snprintf(text, size, "%s", card->uuid); return OK; }
int nvmlDeviceGetName(Card *card, char *text, unsigned size) { snprintf(text, size, "Stand-in"); return OK; }
int nvmlDeviceGetComputeMode(Card *card, int *mode) { *mode = card->mode; return OK; }

static Card *child_of(int parent, unsigned number) {
    for (int index = 0; index < card_count; index++)
        if (cards[index].parent == parent && number-- == 0) return &cards[index];
    return NULL;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    for (*count = 0; child_of(-1, *count); ++*count) {}
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **card) {
    if (setting("forbidden_cards") >> index & 1) return NO_PERMISSION;
    if (setting("lost_cards") >> index & 1) return LOST;
    return (*card = child_of(-1, index)) ? OK : NOT_FOUND;
}

int nvmlDeviceGetMigMode(Card *card, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return child_of(card - cards, 0) ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(Card *card, unsigned *count) { *count = 7; return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(Card *card, unsigned index, Card **slice) {
    return (*slice = child_of(card - cards, index)) ? OK : NOT_FOUND;
}

static int query_error(Card *card) {
    if (setting("mute_cards") >> (card - cards) & 1) return LOST;
    return child_of(card - cards, 0) ? NO_PERMISSION : setting("query_error");
}

/* A card of size 0 has unified memory. */
static int memory_error(Card *card) {
    if (setting("sizes_withheld")) return NO_PERMISSION;
    return card->total ? query_error(card) : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo(Card *card, Memory *memory) {
    u64 used = used_on(card) + card->reserved;
    *memory = (Memory){card->total, card->total - used, used};
    return memory_error(card);
}

int nvmlDeviceGetMemoryInfo_v2(Card *card, Memory2 *memory) {
    if (setting("old_driver")) return NO_FUNCTION;
    u64 used = used_on(card);
    *memory = (Memory2){memory->version, card->total, card->reserved, card->total - card->reserved - used, used};
    return memory_error(card);
}

static int list(Card *card, int wanted, unsigned *count, Process *out) {
    Process found[MOST];
    long figures = setting("figures"), error = query_error(card);
    if (error || figures == NO_LISTS) return error ? error : NOT_SUPPORTED;
    unsigned room = *count;
    *count = figures == NO_PROCESSES ? 0 : holders(card, wanted, found);
    if (*count > room) return TOO_SMALL;
    for (unsigned n = 0; n < *count; n++) {
        out[n] = found[n];
        out[n].pid += setting("pid_offset");
        if (figures != TRUE_FIGURES) out[n].used = figures == ZERO_FIGURES ? 0 : UINT64_MAX;
    }
    return OK;
}

#define LISTS(Kind, wanted) \
    int nvmlDeviceGet##Kind##RunningProcesses_v2(Card *card, unsigned *count, Process *out) { \
        return list(card, wanted, count, out); \
    } \
    int nvmlDeviceGet##Kind##RunningProcesses_v3(Card *card, unsigned *count, Process *out) { \
        return setting("old_driver") ? NO_FUNCTION : list(card, wanted, count, out); \
    }
LISTS(Compute, COMPUTE)
LISTS(Graphics, GRAPHICS)
LISTS(MPSCompute, MPS)
