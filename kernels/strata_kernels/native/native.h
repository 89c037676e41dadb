// The host's side of a step: RAM as a cache of the model's files, and experts computed on the CPU.
// Structures that Python fills in are mirrored in native/structures.py.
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

// team.c: threads that share out numbered tasks. The caller is one of them.
struct team;
struct team *team_start(int num_threads);
void team_stop(struct team *team);
// Returns 0, or EFAULT if a task touched a part of a mapped file that no longer exists.
int team_run(struct team *team, int num_tasks, void (*task)(void *context, int index), void *context);

// ram_tier.c
struct ram_layout {
    int64_t num_layers, num_experts, is_direct, drops_cache;
    const int64_t *fds, *offsets;  // [layers][3][experts]
    const int64_t *matrix_bytes;   // [layers][3]
    const int64_t *slot_ranges;    // [layers][2]: the first and the end of the layer's pool
    const int64_t *slots;          // [slots + experts][2]: host and device address; the last ones are the spill
    int64_t num_slots;
    int64_t *addresses;  // [layers][2][3][experts]: host, then device; valid for what was last located
    int64_t bytes_read;
};
struct ram;
// Brings experts into RAM, and returns 0 or an errno. They stay until the next call.
int strata_ram_locate(struct ram *ram, int layer, const int32_t *experts, int count, int admits);
void strata_ram_expect(struct ram *ram, int layer, const int32_t *experts, int count);

// cpu_experts.c
typedef void (*quantize_fn)(const float *values, void *blocks, int64_t count);
typedef void (*dot_fn)(int count, float *result, size_t, const void *row, size_t, const void *input, size_t, int);
struct cpu_matrix {
    quantize_fn quantize;
    dot_fn dot;
    int64_t row_bytes, input_bytes;
};
struct cpu_layer {
    int64_t hidden, width;
    struct cpu_matrix gate, up, down;
};
enum { FLOAT32, FLOAT16, BFLOAT16 };
struct cpu_batch {
    int64_t layer, num_tokens, top_k, dtype;
    const void *x;
    const int32_t *ids;  // [tokens][top_k]; negative for pairs that are not the CPU's
    const float *weights;
    float *out;
};
struct cpu;
// `addresses` is [3][experts]. Returns 0 or an errno.
int strata_cpu_run(struct cpu *cpu, const struct cpu_batch *batch, const int64_t *addresses);
