// The host's side of a step: RAM as a cache of the model's files, and experts computed on the CPU.
// Python reads the enums and the structures that it fills in from this file, in structures.py.
#pragma once
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

static inline void spin_once(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

static inline int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

enum { FLOAT32, FLOAT16, BFLOAT16 };

// Of a finite number.
static inline float widen_half(uint16_t half, int dtype) {
    union wide { uint32_t bits; float value; };
    if (dtype == BFLOAT16) return (union wide){(uint32_t)half << 16}.value;
    return (union wide){(half & 0x8000u) << 16 | (half & 0x7FFFu) << 13}.value * 0x1p112f;
}

// Into L2, which can wait for more lines at once than L1. The hardware's own prefetcher stops at each page.
enum { PREFETCH_BYTES = 4096, PREFETCH_LOCALITY = 3 };

__attribute__((always_inline)) static inline void prefetch(const char *start, int64_t num_bytes) {
    for (int64_t at = 0; at < num_bytes; at += 64) __builtin_prefetch(start + at, 0, PREFETCH_LOCALITY);
}

// team.c: threads that share out numbered items. The caller is one of them.
struct team;
struct claim {
    int first, end;
    int limit;    // the thread expects to go on from `end` up to here
    int is_cold;  // it did not come from the item before `first`
    int thread;
};
typedef void (*task_fn)(void *context, const struct claim *claim);
struct team *team_start(int num_threads);
void team_stop(struct team *team);
// Threads beyond this many sleep, and the others take their items.
void team_allow(struct team *team, int num_threads);
// The item that a thread starts at in a run of `num_items`.
int team_home(const struct team *team, int thread, int num_items);
// Claims hold from `least` to `most` items, where that many are left.
// Returns 0, or EFAULT if a task touched a part of a mapped file that no longer exists.
int team_run(struct team *team, int num_items, int least, int most, task_fn task, void *context);

// stored_matrices.c
enum packing { IN_BLOCKS = 0, NVFP4_APART = 1, MXFP4_APART = 2, FP8_APART = 3, TRANSPOSED = 4, TRANSPOSED_FP8 = 5 };
// A file may hold gate and up as one matrix, and so their scales and their biases. Halves are of FP8, or transposed.
enum part { WHOLE = 0, EVEN_ROWS = 1, ODD_ROWS = 2, FIRST_HALF = 3, SECOND_HALF = 4 };
enum { FACTOR_BYTES = 128 };  // after an expert's blocks: the float that multiplies the whole matrix, and padding
struct stored_matrix {
    int64_t packing, num_rows, num_columns, block_weights, block_bytes;
    int64_t fd, offset, num_bytes;
    int64_t has_factor, factor_bits;
    int64_t scales_fd, scales_offset, scales_bytes;
    int64_t scale_dtype, tile_rows, tile_columns;  // of FP8, which has a scale for each tile
    int64_t part;
    int64_t biases_fd, biases_offset, biases_bytes, bias_dtype;  // they follow the factor, as floats
};
// Returns 0 or an errno. The files may be open for direct reads. Reading such a gate also puts its up in `up_out`, so
// reading that does nothing.
int strata_read_stored(const struct stored_matrix *matrix, char *out, char *up_out, int drops_cache);

// ram_tier.c. A key is layer * experts + expert, and a pool has the layers whose experts are of one size.
enum holder { STAGE = 1, HELPER = 2 };
enum displaced { NOT_ADMITTED = -2 };  // or -1 if its slot on the card was empty
struct ram_layout {
    int64_t num_layers, num_experts, num_pools, is_direct, drops_cache;
    const int64_t *fds, *offsets;          // [layers][3][experts]
    const int64_t *stored;                 // [layers]: 0, or the address of [3][experts] to read in place of those
    const int64_t *matrix_bytes;           // [layers][3]
    const int64_t *pool_of, *pool_layers;  // [layers], and [pools][layers]
    const int64_t *slots, *slot_pools;     // [slots + ring][2]: host and device address; and [slots]
    const int32_t *ranking;                // every key, from the hottest
    int32_t *slot_of;                      // [keys]: -1 if RAM lacks it
    uint8_t *holders;                      // [keys]: the cards that have it
    int64_t *addresses;                    // [layers][2][3][experts]: host, then device; valid for what was last located
    int64_t num_slots, ring_size;          // experts that find no slot in a pool pass through the ring's, in turn
    int64_t bytes_read, bytes_written_back, found_in_ram, found_on_disk;
};
struct ram;
// Brings experts into RAM, and returns 0 or an errno. They stay until the next call.
int strata_ram_locate(struct ram *ram, int layer, const int32_t *experts, int count, int admits);
// Each missed expert, and the one whose slot on the card it takes, by its key in that pool.
struct swaps {
    int count;
    const int32_t *experts, *displaced;
    int64_t *targets;  // [experts]: gets the device address to which the card first copies that slot, or 0
    int64_t ticket;
    const atomic_llong *accepted;  // becomes the ticket if the card is going to
};
// These three follow a call of strata_ram_locate, and leave its experts where they are.
void ram_swap(struct ram *ram, int layer, const struct swaps *swaps);
void strata_ram_expect(struct ram *ram, int layer, const int32_t *experts, int count);
void ram_refill(struct ram *ram);

// row_reader.c
struct row_table {
    const int64_t *shards;  // [shards][2]: a file, and the offset there. All but the last have `shard_rows`.
    int64_t shard_rows, row_bytes, num_rows;
    const int64_t *ids;
    uint8_t *out;
};
// Reads the first `count` rows of `ids`, on the team's threads if there is one. Returns 0 or an errno.
int read_table_rows(const struct row_table *table, int64_t count, struct team *team);

// cpu_experts.c
typedef void (*quantize_fn)(const float *values, void *blocks, int64_t count);
struct cpu_matrix;
enum { MOST_INPUTS = 4 };
// A row times each of a few quantized inputs. Along the way it prefetches a row's worth of bytes from `ahead`.
typedef void (*dot_fn)(const struct cpu_matrix *matrix, const char *row, const char *const *inputs, int count,
                       float *results, const char *ahead);
struct cpu_matrix {
    quantize_fn quantize;
    dot_fn dot;
    const void *helper;  // what `dot` needs besides: its tables, or ggml's function
    int64_t num_columns, row_bytes, input_bytes;
};
enum function { SILU = 0, GELU_TANH = 1, CAPPED_SILU = 2 };
struct activation {  // as gating.py describes it
    int64_t function;
    double limit, slope, offset;
};
struct cpu_layer {
    int64_t hidden, width;
    struct cpu_matrix gate, up, down;
    int64_t has_factors, has_biases;
    struct activation activation;
};
struct cpu_batch {
    int64_t layer, num_tokens, top_k, dtype;
    const void *x;
    const int32_t *ids;  // [tokens][top_k]; negative for pairs that are not the CPU's
    const float *weights;
    float *out;
};
struct cpu;
struct team *cpu_team(struct cpu *cpu);
// `addresses` is [3][experts]. Returns 0 or an errno.
int strata_cpu_run(struct cpu *cpu, const struct cpu_batch *batch, const int64_t *addresses);

// mailbox.c. Positions among its flags: those that different sides write lie in different cache lines.
enum flag {
    POSTED = 0, LAYER = 1, NUM_TOKENS = 2, TOP_K = 3, HAS_CPU_WORK = 4, NUM_EXPECTED = 5,
    ROWS_POSTED = 6, NUM_ROWS = 7,  // row_requests.py has these
    LOCATED = 8, ROWS_READ = 9,
    COMPUTED = 16,                  // written last, for every request
    ERROR = 24, ROWS_ERROR = 25,    // each an errno
    GAVE_UP_ON = 32,                // the flag that the GPU waited for in vain
    ACCEPTED = 33,                  // the last LOCATED that came in time
};
enum mailbox_size { NUM_FLAGS = 40, MOST_GUESSES = 128 };
struct mailbox {
    atomic_llong *flags;
    const int32_t *lanes, *expected, *displaced;
    int64_t *write_backs;
    struct cpu_batch batch;
    const int64_t *addresses;  // [layers][2][3][experts]
    int64_t num_experts;
    struct ram *ram;  // or null, when every expert is in RAM
    struct cpu *cpu;
    const struct row_table *rows;  // or null
};
