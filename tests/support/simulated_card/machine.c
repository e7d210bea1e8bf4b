/* The cards, and who holds how much of each. All processes share the folder $SIMULATED_MACHINE:
 *
 *   cards            a line each: uuid, total, reserved, compute mode, index of the parent if a MIG slice, else -1
 *   settings/NAME    one number each, read on every call
 *   held/CARD.PID    bytes, and the lists (1 compute, 2 graphics, 4 MPS, 8 even once dead) that the process is in
 */
#include "card.h"

#include <dirent.h>
#include <sys/file.h>
#include <unistd.h>

Card machine[MOST_CARDS];
int card_count;

static FILE *open_in_machine(const char *folder, const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s/%s", getenv("SIMULATED_MACHINE"), folder, name);
    return fopen(path, mode);
}

long setting(const char *name) {
    long value = 0;
    FILE *file = open_in_machine("settings", name, "re");
    if (file) {
        if (fscanf(file, "%ld", &value) != 1) value = 0;
        fclose(file);
    }
    return value;
}

void load_cards(void) {
    FILE *file = card_count ? NULL : open_in_machine(".", "cards", "re");
    if (!file) return;
    int count = 0;
    for (Card *c = machine; fscanf(file, "%95s %llu %llu %d %d", c->uuid, &c->total, &c->reserved, &c->mode, &c->parent) == 5; c++)
        count++;
    card_count = count;
    fclose(file);
}

static int is_alive(unsigned pid) {
    char path[64], line[1024] = "";
    snprintf(path, sizeof path, "/proc/%u/stat", pid);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    char *end = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    return end && end[2] != 'Z';
}

unsigned holders(int card, int wanted, Process *found) {
    char path[4096];
    snprintf(path, sizeof path, "%s/held", getenv("SIMULATED_MACHINE"));
    DIR *folder = opendir(path);
    unsigned count = 0, pid;
    int index, lists;
    u64 used;
    for (struct dirent *entry; folder && count < MOST_PROCESSES && (entry = readdir(folder));) {
        if (sscanf(entry->d_name, "%d.%u", &index, &pid) != 2 || index != card) continue;
        FILE *file = open_in_machine("held", entry->d_name, "re");
        if (!file) continue;
        if (fscanf(file, "%llu %d", &used, &lists) == 2 && (lists & wanted) && ((lists & EVEN_DEAD) || is_alive(pid)))
            found[count++] = (Process){pid, used, -1, -1};
        fclose(file);
    }
    if (folder) closedir(folder);
    return count;
}

u64 card_capacity(int card) { return machine[card].total - machine[card].reserved; }

u64 card_used(int card) {
    Process found[MOST_PROCESSES];
    u64 used = 0;
    for (unsigned n = holders(card, COMPUTE | GRAPHICS | MPS, found); n--;) used += found[n].used;
    return used < card_capacity(card) ? used : card_capacity(card);
}

static int write_held(int card, u64 bytes, int lists) {
    char draft[4096], path[4096];
    snprintf(draft, sizeof draft, "%s/held/draft%d", getenv("SIMULATED_MACHINE"), getpid());
    snprintf(path, sizeof path, "%s/held/%d.%d", getenv("SIMULATED_MACHINE"), card, getpid());
    FILE *file = fopen(draft, "we");
    fprintf(file, "%llu %d", bytes, lists);
    fclose(file);
    return rename(draft, path);
}

/* Takes memory for this process, or gives it back if `bytes` is negative. */
int book(int card, long long bytes) {
    static u64 booked[MOST_CARDS];
    FILE *turn = open_in_machine(".", "cards", "re");
    flock(fileno(turn), LOCK_EX);
    int fits = bytes < 0 || card_used(card) + bytes <= card_capacity(card);
    if (fits) write_held(card, booked[card] += bytes, COMPUTE);
    flock(fileno(turn), LOCK_UN);
    fclose(turn);
    return fits ? OK : NO_MEMORY;
}

/* For a test without CUDA: this process now holds `bytes` on its visible card `ordinal`, whether they fit or not. */
API int holdOnCard(int ordinal, u64 bytes, int lists) {
    load_cards();
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    while (visible && ordinal--) visible = strchr(visible, ',') ? strchr(visible, ',') + 1 : NULL;
    for (int card = 0; visible && card < card_count; card++)
        if (!strncmp(visible, machine[card].uuid, strlen(machine[card].uuid))) return write_held(card, bytes, lists);
    return BAD_DEVICE;
}
