// Experts read from the model's files into slots of RAM, by a few threads at once.
#include "ram_tier.h"
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

static int64_t entry_of(const struct ram_layout *layout, int key, int matrix) {
    return (key / layout->num_experts * 3 + matrix) * layout->num_experts + key % layout->num_experts;
}

// Direct reads start and end on blocks, so each matrix has a block to spare and sits as its file offset dictates.
int64_t place_in_slot(const struct ram *ram, int slot, int key, int matrix) {
    const struct ram_layout *layout = ram->layout;
    const int64_t *sizes = layout->matrix_bytes + key / layout->num_experts * 3;
    int is_packed = ram->slots[slot].is_packed;
    int64_t at = layout->is_direct && !is_packed ? layout->offsets[entry_of(layout, key, matrix)] % BLOCK : 0;
    for (int before = 0; before < matrix; before++)
        at += is_packed ? sizes[before] : (sizes[before] + 2 * BLOCK - 1) / BLOCK * BLOCK;
    return at;
}

static int read_matrix(const struct ram *ram, struct read read) {
    const struct ram_layout *layout = ram->layout;
    int64_t entry = entry_of(layout, read.key, read.matrix), place = place_in_slot(ram, read.slot, read.key, read.matrix);
    const struct stored_matrix *stored = (const void *)layout->stored[read.key / layout->num_experts];
    char *slot = (char *)layout->slots[2 * read.slot];
    if (stored)
        return strata_read_stored(stored + entry % (3 * layout->num_experts), slot + place,
                                  slot + place_in_slot(ram, read.slot, read.key, 1), layout->drops_cache);
    int64_t skew = place % BLOCK, offset = layout->offsets[entry] - skew;
    int64_t needed = skew + layout->matrix_bytes[entry / layout->num_experts];
    int64_t asked = layout->is_direct ? (needed + BLOCK - 1) / BLOCK * BLOCK : needed;
    char *target = slot + place - skew;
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
        int error = read_matrix(ram, read);
        pthread_mutex_lock(&ram->mutex);
        if (error) ram->error = error;  // for good: the slot holds rubbish
        ram->layout->bytes_read += ram->layout->matrix_bytes[read.key / ram->layout->num_experts * 3 + read.matrix];
        if (!--ram->slots[read.slot].num_pending) ram->num_reading--, pthread_cond_broadcast(&ram->finished);
    }
    pthread_mutex_unlock(&ram->mutex);
    return NULL;
}

void start_reading(struct ram *ram, int slot, int key) {
    ram->slots[slot].num_pending = 3, ram->slots[slot].is_packed = 0, ram->num_reading++;
    for (int matrix = 0; matrix < 3; matrix++) ram->queue[ram->tail++ % ram->capacity] = (struct read){slot, key, matrix};
    pthread_cond_broadcast(&ram->queued);
}

int start_readers(struct ram *ram) {
    while (ram->num_readers < NUM_READERS && !pthread_create(&ram->readers[ram->num_readers], NULL, serve_reads, ram))
        pthread_setname_np(ram->readers[ram->num_readers++], "strata-disk");
    return ram->num_readers;
}

void stop_readers(struct ram *ram) {
    pthread_mutex_lock(&ram->mutex);
    ram->is_stopping = 1;
    pthread_cond_broadcast(&ram->queued);
    pthread_mutex_unlock(&ram->mutex);
    for (int i = 0; i < ram->num_readers; i++) pthread_join(ram->readers[i], NULL);
}
