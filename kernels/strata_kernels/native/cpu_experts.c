// SwiGLU experts on ggml's dot products, read from RAM in place. Each row is read once for all its tokens.
#include "native.h"
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { GATED_ROWS = 16, DOWN_ROWS = 32, PREFETCH_BYTES = 4096 };

struct cpu {
    struct team *team;
    const struct cpu_layer *layers;
    int num_experts;
    char *scratch;
    size_t scratch_bytes;
};

struct job {
    const struct cpu_layer *layer;
    const struct cpu_batch *batch;
    const int64_t *gates, *ups, *downs;
    int num_used, num_tokens, num_chunks;
    int32_t *used, *bounds, *pairs, *tokens;  // expert used[i] has pairs[bounds[i]] up to pairs[bounds[i + 1]]
    atomic_int *chunks_done;
    char *gate_inputs, *up_inputs, *down_inputs;  // quantized: by token, by token, by place in `pairs`
    float *middle;
};

static float widen(uint16_t bits, int dtype) {
    union { uint32_t bits; float value; } wide = {(uint32_t)bits << 16};
    if (dtype == BFLOAT16) return wide.value;
    wide.bits = (uint32_t)(bits & 0x8000) << 16 | (uint32_t)(bits & 0x7FFF) << 13;
    return wide.value * 0x1p112f;
}

// The hardware's prefetcher stops at each page, and a task is only a few pages long.
static inline void prefetch_row(const char *row, int64_t row_bytes, const char *end) {
    for (const char *at = row + PREFETCH_BYTES; at < row + PREFETCH_BYTES + row_bytes && at < end; at += 64)
        __builtin_prefetch(at, 0, 2);
}

static inline void prefetch_start(const char *rows, const char *end) {
    prefetch_row(rows - PREFETCH_BYTES, PREFETCH_BYTES, end);
}

static void quantize_token(void *context, int index) {
    struct job *job = context;
    const struct cpu_layer *layer = job->layer;
    int64_t token = job->tokens[index], hidden = layer->hidden, dtype = job->batch->dtype;
    float widened[hidden];
    const float *x = (const float *)job->batch->x + token * hidden;
    if (dtype != FLOAT32) {
        for (int i = 0; i < hidden; i++) widened[i] = widen(((const uint16_t *)job->batch->x)[token * hidden + i], dtype);
        x = widened;
    }
    layer->gate.quantize(x, job->gate_inputs + token * layer->gate.input_bytes, hidden);
    if (job->up_inputs != job->gate_inputs) layer->up.quantize(x, job->up_inputs + token * layer->up.input_bytes, hidden);
}

static void gated_chunk(void *context, int index) {
    struct job *job = context;
    const struct cpu_layer *layer = job->layer;
    int i = index / job->num_chunks, first = index % job->num_chunks * GATED_ROWS;
    int end = first + GATED_ROWS < layer->width ? first + GATED_ROWS : layer->width;
    int64_t gate_bytes = layer->gate.row_bytes, up_bytes = layer->up.row_bytes;
    const char *gate = (const char *)job->gates[job->used[i]], *up = (const char *)job->ups[job->used[i]];
    prefetch_start(gate + first * gate_bytes, gate + end * gate_bytes);
    prefetch_start(up + first * up_bytes, up + end * up_bytes);
    for (int row = first; row < end; row++) {
        prefetch_row(gate + row * gate_bytes, gate_bytes, gate + end * gate_bytes);
        prefetch_row(up + row * up_bytes, up_bytes, up + end * up_bytes);
        for (int place = job->bounds[i]; place < job->bounds[i + 1]; place++) {
            int64_t token = job->pairs[place] / job->batch->top_k;
            float g, u;
            layer->gate.dot(layer->hidden, &g, 0, gate + row * gate_bytes, 0, job->gate_inputs + token * layer->gate.input_bytes, 0, 1);
            layer->up.dot(layer->hidden, &u, 0, up + row * up_bytes, 0, job->up_inputs + token * layer->up.input_bytes, 0, 1);
            job->middle[place * layer->width + row] = g / (1 + expf(-g)) * u;
        }
    }
    if (++job->chunks_done[i] < job->num_chunks) return;
    for (int place = job->bounds[i]; place < job->bounds[i + 1]; place++)
        layer->down.quantize(job->middle + place * layer->width, job->down_inputs + place * layer->down.input_bytes, layer->width);
}

// One task sums a few outputs over every expert, so the order of the sum does not depend on the threads.
static void down_chunk(void *context, int index) {
    struct job *job = context;
    const struct cpu_layer *layer = job->layer;
    const struct cpu_batch *batch = job->batch;
    int first = index * DOWN_ROWS, count = first + DOWN_ROWS < layer->hidden ? DOWN_ROWS : layer->hidden - first;
    int64_t row_bytes = layer->down.row_bytes;
    for (int64_t token = 0; token < batch->num_tokens; token++)
        memset(batch->out + token * layer->hidden + first, 0, count * sizeof(float));
    for (int i = -1; i < job->num_used; i++) {
        if (i + 1 < job->num_used) {
            const char *next = (const char *)job->downs[job->used[i + 1]] + first * row_bytes;
            prefetch_start(next, next + count * row_bytes);
        }
        if (i < 0) continue;
        const char *rows = (const char *)job->downs[job->used[i]] + first * row_bytes;
        for (int row = 0; row < count; row++) {
            prefetch_row(rows + row * row_bytes, row_bytes, rows + count * row_bytes);
            for (int place = job->bounds[i]; place < job->bounds[i + 1]; place++) {
                int64_t pair = job->pairs[place];
                float value;
                layer->down.dot(layer->width, &value, 0, rows + row * row_bytes, 0, job->down_inputs + place * layer->down.input_bytes, 0, 1);
                batch->out[pair / batch->top_k * layer->hidden + first + row] += batch->weights[pair] * value;
            }
        }
    }
}

// Returns the bytes needed. With no scratch it only measures.
static size_t lay_out(struct job *job, char *scratch, int64_t num_experts, int64_t num_pairs) {
    const struct cpu_layer *layer = job->layer;
    int64_t num_tokens = job->batch->num_tokens;
    size_t at = 0;
#define TAKE(field, bytes) (job->field = (void *)((uintptr_t)scratch + at), at += ((bytes) + 63) / 64 * 64)
    TAKE(used, 4 * num_experts), TAKE(bounds, 4 * (num_experts + 1)), TAKE(chunks_done, 4 * num_experts);
    TAKE(pairs, 4 * num_pairs), TAKE(tokens, 4 * num_tokens), TAKE(middle, 4 * num_pairs * layer->width);
    TAKE(gate_inputs, num_tokens * layer->gate.input_bytes), TAKE(up_inputs, num_tokens * layer->up.input_bytes);
    TAKE(down_inputs, num_pairs * layer->down.input_bytes);
#undef TAKE
    if (layer->up.quantize == layer->gate.quantize) job->up_inputs = job->gate_inputs;
    return at;
}

static void sort_pairs(struct job *job, int num_experts) {
    const struct cpu_batch *batch = job->batch;
    int32_t cursor[num_experts];
    memset(cursor, 0, sizeof cursor);
    for (int pair = 0; pair < batch->num_tokens * batch->top_k; pair++)
        if (batch->ids[pair] >= 0) cursor[batch->ids[pair]]++;
    job->bounds[0] = 0;
    for (int expert = 0; expert < num_experts; expert++) {
        if (!cursor[expert]) continue;
        int i = job->num_used++;
        job->chunks_done[i] = 0;
        job->used[i] = expert, job->bounds[i + 1] = job->bounds[i] + cursor[expert];
        cursor[expert] = job->bounds[i];
    }
    for (int pair = 0; pair < batch->num_tokens * batch->top_k; pair++) {
        if (batch->ids[pair] < 0) continue;
        job->pairs[cursor[batch->ids[pair]]++] = pair;
        int token = pair / batch->top_k;
        if (!job->num_tokens || job->tokens[job->num_tokens - 1] != token) job->tokens[job->num_tokens++] = token;
    }
}

int strata_cpu_run(struct cpu *cpu, const struct cpu_batch *batch, const int64_t *addresses) {
    const struct cpu_layer *layer = &cpu->layers[batch->layer];
    struct job job = {layer, batch, addresses, addresses + cpu->num_experts, addresses + 2 * cpu->num_experts,
                      .num_chunks = (layer->width + GATED_ROWS - 1) / GATED_ROWS};
    int64_t num_pairs = batch->num_tokens * batch->top_k;
    size_t needed = lay_out(&job, NULL, cpu->num_experts, num_pairs);
    if (needed > cpu->scratch_bytes) {
        free(cpu->scratch);
        cpu->scratch_bytes = (cpu->scratch = aligned_alloc(64, needed)) ? needed : 0;
        if (!cpu->scratch) return ENOMEM;
    }
    lay_out(&job, cpu->scratch, cpu->num_experts, num_pairs);
    sort_pairs(&job, cpu->num_experts);
    job.num_tokens == 1 ? quantize_token(&job, 0) : (void)team_run(cpu->team, job.num_tokens, quantize_token, &job);
    int error = team_run(cpu->team, job.num_used * job.num_chunks, gated_chunk, &job);
    return error ? error : team_run(cpu->team, (layer->hidden + DOWN_ROWS - 1) / DOWN_ROWS, down_chunk, &job);
}

struct cpu *strata_cpu_start(const struct cpu_layer *layers, int num_experts, int num_threads) {
    struct cpu *cpu = malloc(sizeof *cpu);
    *cpu = (struct cpu){team_start(num_threads), layers, num_experts, NULL, 0};
    return cpu;
}

void strata_cpu_stop(struct cpu *cpu) {
    team_stop(cpu->team);
    free(cpu->scratch);
    free(cpu);
}

enum { READ_BYTES = 1 << 20 };

static void read_chunk(void *context, int index) {
    const uint64_t *words = (const uint64_t *)context + (size_t)index * (READ_BYTES / 8);
    uint64_t sum = 0;
    for (int i = 0; i < READ_BYTES / 8; i += 8) {
        __builtin_prefetch((const char *)(words + i) + PREFETCH_BYTES, 0, 2);
        sum += words[i];
    }
    __asm__ volatile("" : : "r"(sum));
}

// Only pulls every cache line in, with the same threads: the ceiling that experts are measured against.
int strata_cpu_read(struct cpu *cpu, void *memory, int64_t num_bytes) {
    return team_run(cpu->team, num_bytes / READ_BYTES, read_chunk, memory);
}
