// RAM as a least-recently-used cache of the experts in the model's files, read by a few threads at once.
#include "native.h"
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

enum { BLOCK = 4096, NUM_READERS = 12 };
// A wrong guess delays the reads that are needed, so only the likeliest few are acted on.
enum { MOST_EXPECTED = 2 };

struct slot {
    int64_t last_used;
    int key, num_pending;  // the key is layer * experts + expert, or -1
};

struct read {
    int slot, key, matrix;
};

struct ram {
    struct ram_layout *layout;
    struct slot *slots;
    int *slot_of;
    int64_t clock, ring_turn, head, tail, capacity;
    struct read *queue;
    int error, is_stopping, num_readers;
    pthread_mutex_t mutex;
    pthread_cond_t queued, finished;
    pthread_t readers[NUM_READERS];
};

static int64_t entry_of(const struct ram_layout *layout, int key, int matrix) {
    return (key / layout->num_experts * 3 + matrix) * layout->num_experts + key % layout->num_experts;
}

// Direct reads start and end on blocks, so each matrix has a block to spare and sits as its file offset dictates.
static int64_t place_in_slot(const struct ram_layout *layout, int key, int matrix) {
    int64_t at = layout->is_direct ? layout->offsets[entry_of(layout, key, matrix)] % BLOCK : 0;
    for (int before = 0; before < matrix; before++)
        at += (layout->matrix_bytes[key / layout->num_experts * 3 + before] + 2 * BLOCK - 1) / BLOCK * BLOCK;
    return at;
}

static int read_matrix(const struct ram_layout *layout, struct read read) {
    int64_t entry = entry_of(layout, read.key, read.matrix), place = place_in_slot(layout, read.key, read.matrix);
    int64_t skew = place % BLOCK, offset = layout->offsets[entry] - skew;
    int64_t needed = skew + layout->matrix_bytes[entry / layout->num_experts];
    int64_t asked = layout->is_direct ? (needed + BLOCK - 1) / BLOCK * BLOCK : needed;
    char *target = (char *)layout->slots[2 * read.slot] + place - skew;
    for (int64_t done = 0; done < needed;) {
        ssize_t got = TEMP_FAILURE_RETRY(pread(layout->fds[entry], target + done, asked - done, offset + done));
        if (got <= 0) return got < 0 ? errno : ENODATA;
        done += got;
    }
    if (layout->drops_cache) posix_fadvise(layout->fds[entry], offset, needed, POSIX_FADV_DONTNEED);
    return 0;
}

static void *serve_reads(void *argument) {
    struct ram *ram = argument;
    pthread_mutex_lock(&ram->mutex);
    while (!ram->is_stopping) {
        if (ram->head == ram->tail) {
            pthread_cond_wait(&ram->queued, &ram->mutex);
            continue;
        }
        struct read read = ram->queue[ram->head++ % ram->capacity];
        pthread_mutex_unlock(&ram->mutex);
        int error = read_matrix(ram->layout, read);
        pthread_mutex_lock(&ram->mutex);
        if (error) ram->error = error;  // for good: the slot holds rubbish
        ram->layout->bytes_read += ram->layout->matrix_bytes[read.key / ram->layout->num_experts * 3 + read.matrix];
        if (!--ram->slots[read.slot].num_pending) pthread_cond_broadcast(&ram->finished);
    }
    pthread_mutex_unlock(&ram->mutex);
    return NULL;
}

static void start_reading(struct ram *ram, int slot, int key) {
    ram->slots[slot].num_pending = 3;
    for (int matrix = 0; matrix < 3; matrix++) ram->queue[ram->tail++ % ram->capacity] = (struct read){slot, key, matrix};
    pthread_cond_broadcast(&ram->queued);
}

// Returns the slot that the key now has, or -1 if all are in use.
static int admit(struct ram *ram, int key) {
    const int64_t *range = ram->layout->slot_ranges + key / ram->layout->num_experts * 2;
    int64_t oldest = ram->clock;
    int victim = -1;
    for (int slot = range[0]; slot < range[1] && oldest; slot++)
        if (ram->slots[slot].last_used < oldest && !ram->slots[slot].num_pending) oldest = ram->slots[victim = slot].last_used;
    if (victim < 0) return -1;
    if (ram->slots[victim].key >= 0) ram->slot_of[ram->slots[victim].key] = -1;
    ram->slots[victim].key = key, ram->slots[victim].last_used = ram->clock, ram->slot_of[key] = victim;
    start_reading(ram, victim, key);
    return victim;
}

static int pass_through_ring(struct ram *ram, int key) {
    int slot = ram->layout->num_slots + ram->ring_turn++ % ram->layout->ring_size;
    while (ram->slots[slot].num_pending) pthread_cond_wait(&ram->finished, &ram->mutex);
    start_reading(ram, slot, key);
    return slot;
}

int strata_ram_locate(struct ram *ram, int layer, const int32_t *experts, int count, int admits) {
    const struct ram_layout *layout = ram->layout;
    int first_key = layer * layout->num_experts, slots[count + 1], num_in_ring = 0;
    pthread_mutex_lock(&ram->mutex);
    ram->clock++;
    for (int i = 0; i < count; i++)
        if ((slots[i] = ram->slot_of[first_key + experts[i]]) >= 0 && admits) ram->slots[slots[i]].last_used = ram->clock;
    for (int i = 0; i < count; i++) {
        int key = first_key + experts[i];
        if (slots[i] < 0 && admits) slots[i] = admit(ram, key);
        if (slots[i] < 0) slots[i] = pass_through_ring(ram, key), num_in_ring++;
        for (int side = 0; side < 2; side++)
            for (int matrix = 0; matrix < 3; matrix++)
                layout->addresses[((layer * 2 + side) * 3 + matrix) * layout->num_experts + experts[i]] =
                    layout->slots[2 * slots[i] + side] + place_in_slot(layout, key, matrix);
    }
    for (int i = 0; i < count; i++)
        while (ram->slots[slots[i]].num_pending) pthread_cond_wait(&ram->finished, &ram->mutex);
    int error = num_in_ring > layout->ring_size ? ENOBUFS : ram->error;
    pthread_mutex_unlock(&ram->mutex);
    return error;
}

// Starts reading experts that will probably be asked for, likeliest first. Negative ones are skipped.
void strata_ram_expect(struct ram *ram, int layer, const int32_t *experts, int count) {
    pthread_mutex_lock(&ram->mutex);
    for (int i = 0, started = 0; i < count && started < MOST_EXPECTED && ram->tail - ram->head < NUM_READERS; i++) {
        int key = layer * ram->layout->num_experts + experts[i];
        if (experts[i] >= 0 && ram->slot_of[key] < 0) started += admit(ram, key) >= 0;
    }
    pthread_mutex_unlock(&ram->mutex);
}

struct ram *strata_ram_start(struct ram_layout *layout) {
    int64_t num_keys = layout->num_layers * layout->num_experts, num_slots = layout->num_slots + layout->ring_size;
    struct ram *ram = malloc(sizeof *ram);
    *ram = (struct ram){layout, malloc(num_slots * sizeof(struct slot)), malloc(num_keys * sizeof(int)),
                        .capacity = 3 * num_slots, .queue = malloc(3 * num_slots * sizeof(struct read)),
                        .mutex = PTHREAD_MUTEX_INITIALIZER, .queued = PTHREAD_COND_INITIALIZER,
                        .finished = PTHREAD_COND_INITIALIZER};
    for (int slot = 0; slot < num_slots; slot++) ram->slots[slot] = (struct slot){0, -1, 0};
    for (int key = 0; key < num_keys; key++) ram->slot_of[key] = -1;
    while (ram->num_readers < NUM_READERS && !pthread_create(&ram->readers[ram->num_readers], NULL, serve_reads, ram))
        pthread_setname_np(ram->readers[ram->num_readers++], "strata-disk");
    return ram->num_readers ? ram : NULL;
}

void strata_ram_stop(struct ram *ram) {
    pthread_mutex_lock(&ram->mutex);
    ram->is_stopping = 1;
    pthread_cond_broadcast(&ram->queued);
    pthread_mutex_unlock(&ram->mutex);
    for (int i = 0; i < ram->num_readers; i++) pthread_join(ram->readers[i], NULL);
    free(ram->slots), free(ram->slot_of), free(ram->queue), free(ram);
}
