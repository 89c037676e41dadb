// Gated experts read from RAM in place. Each row is read once for all its tokens.
#include "native.h"

#include "../experts/activation.h"
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

// An item of the first phase is a row of gate and of up. One of the second is DOWN_ROWS rows of every expert's down.
enum { DOWN_ROWS = 16, LEAST_CLAIM_BYTES = 12288, MOST_CLAIM_BYTES = 262144, MOST_CLAIM_FLOOR = 4 };

struct cpu {
    struct team *team;
    const struct cpu_layer *layers;
    int num_experts;
    char *scratch;
    size_t scratch_bytes;
};

struct job {
    struct team *team;
    const struct cpu_layer *layer;
    const struct cpu_batch *batch;
    const int64_t *gates, *ups, *downs;
    int num_used, num_tokens, num_down_items;
    int32_t *used, *bounds, *pairs, *tokens;  // expert used[i] has pairs[bounds[i]] up to pairs[bounds[i + 1]]
    atomic_int *rows_done;
    char *gate_inputs, *up_inputs, *down_inputs;  // quantized: by token, by token, by place in `pairs`
    const char **gate_input_at, **up_input_at, **down_input_at;  // by place, as are the next two
    float **out_at, *middle;
};

static void widen(const uint16_t *halves, float *values, int64_t count, int dtype) {
    for (int64_t i = 0; i < count; i++) values[i] = widen_half(halves[i], dtype);
}

static void quantize_tokens(void *context, const struct claim *claim) {
    struct job *job = context;
    const struct cpu_matrix *gate = &job->layer->gate, *up = &job->layer->up;
    int64_t hidden = job->layer->hidden, dtype = job->batch->dtype;
    float widened[hidden];
    for (int i = claim->first; i < claim->end; i++) {
        int64_t token = job->tokens[i];
        if (dtype != FLOAT32) widen((const uint16_t *)job->batch->x + token * hidden, widened, hidden, dtype);
        const float *x = dtype == FLOAT32 ? (const float *)job->batch->x + token * hidden : widened;
        gate->quantize(x, job->gate_inputs + token * gate->input_bytes, hidden);
        if (job->up_inputs != job->gate_inputs) up->quantize(x, job->up_inputs + token * up->input_bytes, hidden);
    }
}

static inline const char *row_of(const struct job *job, const int64_t *matrices, int i, int row, int64_t row_bytes) {
    return (const char *)matrices[job->used[i]] + row * row_bytes;
}

// It follows the matrix's last row.
static inline float factor_of(const struct job *job, const int64_t *matrices, int i, int num_rows, int64_t row_bytes) {
    return job->layer->has_factors ? *(const float *)row_of(job, matrices, i, num_rows, row_bytes) : 1;
}

// They follow the factor.
static inline float bias_of(const struct job *job, const int64_t *matrices, int i, int row, int num_rows,
                            int64_t row_bytes) {
    if (!job->layer->has_biases) return 0;
    const char *biases = row_of(job, matrices, i, num_rows, row_bytes) + FACTOR_BYTES * job->layer->has_factors;
    return ((const float *)biases)[row];
}

// How many rows the prefetches run ahead by.
static inline int lead_of(int64_t row_bytes) { return (PREFETCH_BYTES + row_bytes - 1) / row_bytes; }

// Whoever finishes an expert's last rows quantizes its inputs to down.
static void finish_rows(struct job *job, int i, int count) {
    const struct cpu_matrix *down = &job->layer->down;
    int64_t width = job->layer->width;
    if ((job->rows_done[i] += count) < width) return;
    for (int place = job->bounds[i]; place < job->bounds[i + 1]; place++)
        down->quantize(job->middle + place * width, job->down_inputs + place * down->input_bytes, width);
}

static void gated_rows(void *context, const struct claim *claim) {
    struct job *job = context;
    const struct cpu_matrix *gate = &job->layer->gate, *up = &job->layer->up;
    int width = job->layer->width, lead = lead_of(gate->row_bytes + up->row_bytes);
    // With no rows left to prefetch, the thread turns to those that it will start the next phase with.
    int down_row = team_home(job->team, claim->thread, job->num_down_items) * DOWN_ROWS;
    const char *next_phase = row_of(job, job->downs, 0, down_row, job->layer->down.row_bytes);
    int item = claim->is_cold ? claim->first - lead : claim->first;
    int i = claim->first / width, row = claim->first % width, count = 0;
    int i_ahead = (item + lead) / width, row_ahead = (item + lead) % width;
    for (; item < claim->end; item++) {
        const char *gate_ahead, *up_ahead;
        if (item + lead < claim->limit) {
            gate_ahead = row_of(job, job->gates, i_ahead, row_ahead, gate->row_bytes);
            up_ahead = row_of(job, job->ups, i_ahead, row_ahead, up->row_bytes);
            if (++row_ahead == width) row_ahead = 0, i_ahead++;
        } else {
            gate_ahead = next_phase, up_ahead = next_phase + gate->row_bytes, next_phase = up_ahead + up->row_bytes;
        }
        if (item < claim->first) {
            prefetch(gate_ahead, gate->row_bytes), prefetch(up_ahead, up->row_bytes);
            continue;
        }
        const char *gate_row = row_of(job, job->gates, i, row, gate->row_bytes);
        const char *up_row = row_of(job, job->ups, i, row, up->row_bytes);
        float gate_factor = factor_of(job, job->gates, i, width, gate->row_bytes);
        float up_factor = factor_of(job, job->ups, i, width, up->row_bytes);
        float gate_bias = bias_of(job, job->gates, i, row, width, gate->row_bytes);
        float up_bias = bias_of(job, job->ups, i, row, width, up->row_bytes);
        for (int64_t place = job->bounds[i]; place < job->bounds[i + 1]; place += MOST_INPUTS) {
            int num_inputs = MIN(job->bounds[i + 1] - place, MOST_INPUTS);
            float gates[MOST_INPUTS], ups[MOST_INPUTS];
            gate->dot(gate, gate_row, job->gate_input_at + place, num_inputs, gates, gate_ahead);
            up->dot(up, up_row, job->up_input_at + place, num_inputs, ups, up_ahead);
            for (int j = 0; j < num_inputs; j++)
                job->middle[(place + j) * width + row] = activate(
                    &job->layer->activation, gates[j] * gate_factor + gate_bias, ups[j] * up_factor + up_bias);
        }
        count++;
        if (++row == width) finish_rows(job, i++, count), row = count = 0;
    }
    if (count) finish_rows(job, i, count);
}

// Goes through rows `first` to `end` of each expert's down, and then through as many more, up to `limit`.
struct down_walk {
    int i, row, first, end, limit;
};

static inline const char *next_down_row(const struct job *job, struct down_walk *walk, const char *otherwise) {
    if (walk->row >= walk->limit) return otherwise;
    const char *row = row_of(job, job->downs, walk->i, walk->row, job->layer->down.row_bytes);
    if (++walk->row < walk->end) return row;
    if (++walk->i == job->num_used) {
        int end = 2 * walk->end - walk->first;
        walk->i = 0, walk->first = walk->end, walk->end = end < walk->limit ? end : walk->limit;
    }
    walk->row = walk->first;
    return row;
}

// One thread sums an output over every expert, so the order of the sum does not depend on the threads.
static void down_rows(void *context, const struct claim *claim) {
    struct job *job = context;
    const struct cpu_matrix *down = &job->layer->down;
    const struct cpu_batch *batch = job->batch;
    int hidden = job->layer->hidden, first = claim->first * DOWN_ROWS;
    int end = MIN(claim->end * DOWN_ROWS, hidden);
    struct down_walk walk = {0, first, first, end, MIN(claim->limit * DOWN_ROWS, hidden)};
    for (int lead = lead_of(down->row_bytes); lead > 0; lead--) {
        const char *ahead = next_down_row(job, &walk, NULL);
        if (ahead && claim->is_cold) prefetch(ahead, down->row_bytes);
    }
    for (int64_t token = 0; token < batch->num_tokens; token++)
        memset(batch->out + token * hidden + first, 0, (end - first) * sizeof(float));
    for (int i = 0; i < job->num_used; i++) {
        const char *weights = row_of(job, job->downs, i, first, down->row_bytes);
        float factor = factor_of(job, job->downs, i, hidden, down->row_bytes);
        if (i + 1 < job->num_used)
            prefetch(job->down_inputs + job->bounds[i + 1] * down->input_bytes, down->input_bytes);
        for (int row = first; row < end; row++, weights += down->row_bytes) {
            const char *ahead = next_down_row(job, &walk, weights);
            float bias = bias_of(job, job->downs, i, row, hidden, down->row_bytes);
            for (int place = job->bounds[i]; place < job->bounds[i + 1]; place += MOST_INPUTS) {
                int num_inputs = MIN(job->bounds[i + 1] - place, MOST_INPUTS);
                float values[MOST_INPUTS];
                down->dot(down, weights, job->down_input_at + place, num_inputs, values, ahead);
                for (int j = 0; j < num_inputs; j++)
                    job->out_at[place + j][row] += batch->weights[job->pairs[place + j]] * (values[j] * factor + bias);
            }
        }
    }
}

static int run_phase(struct job *job, int num_items, int64_t item_bytes, task_fn task) {
    int least = MAX(LEAST_CLAIM_BYTES / item_bytes, 1), most = MAX(MOST_CLAIM_BYTES / item_bytes, MOST_CLAIM_FLOOR);
    return team_run(job->team, num_items, least, most, task, job);
}

// Returns the bytes needed. With no scratch it only measures.
static size_t lay_out(struct job *job, char *scratch, int64_t num_experts, int64_t num_pairs) {
    const struct cpu_layer *layer = job->layer;
    int64_t num_tokens = job->batch->num_tokens;
    size_t at = 0;
#define TAKE(field, bytes) (job->field = (void *)((uintptr_t)scratch + at), at += ((bytes) + 63) / 64 * 64)
    TAKE(used, 4 * num_experts), TAKE(bounds, 4 * (num_experts + 1)), TAKE(rows_done, 4 * num_experts);
    TAKE(pairs, 4 * num_pairs), TAKE(tokens, 4 * num_tokens), TAKE(middle, 4 * num_pairs * layer->width);
    TAKE(gate_inputs, num_tokens * layer->gate.input_bytes), TAKE(up_inputs, num_tokens * layer->up.input_bytes);
    TAKE(down_inputs, num_pairs * layer->down.input_bytes), TAKE(out_at, 8 * num_pairs);
    TAKE(gate_input_at, 8 * num_pairs), TAKE(up_input_at, 8 * num_pairs), TAKE(down_input_at, 8 * num_pairs);
#undef TAKE
    if (layer->up.quantize == layer->gate.quantize) job->up_inputs = job->gate_inputs;
    return at;
}

static void sort_pairs(struct job *job, int num_experts) {
    const struct cpu_batch *batch = job->batch;
    const struct cpu_layer *layer = job->layer;
    int32_t cursor[num_experts];
    memset(cursor, 0, sizeof cursor);
    for (int pair = 0; pair < batch->num_tokens * batch->top_k; pair++)
        if (batch->ids[pair] >= 0) cursor[batch->ids[pair]]++;
    job->bounds[0] = 0;
    for (int expert = 0; expert < num_experts; expert++) {
        if (!cursor[expert]) continue;
        int i = job->num_used++;
        job->rows_done[i] = 0;
        job->used[i] = expert, job->bounds[i + 1] = job->bounds[i] + cursor[expert];
        cursor[expert] = job->bounds[i];
    }
    for (int pair = 0; pair < batch->num_tokens * batch->top_k; pair++) {
        if (batch->ids[pair] < 0) continue;
        int64_t place = cursor[batch->ids[pair]]++, token = pair / batch->top_k;
        job->pairs[place] = pair, job->out_at[place] = batch->out + token * layer->hidden;
        job->gate_input_at[place] = job->gate_inputs + token * layer->gate.input_bytes;
        job->up_input_at[place] = job->up_inputs + token * layer->up.input_bytes;
        job->down_input_at[place] = job->down_inputs + place * layer->down.input_bytes;
        if (!job->num_tokens || job->tokens[job->num_tokens - 1] != token) job->tokens[job->num_tokens++] = token;
    }
}

int strata_cpu_run(struct cpu *cpu, const struct cpu_batch *batch, const int64_t *addresses) {
    const struct cpu_layer *layer = &cpu->layers[batch->layer];
    struct job job = {cpu->team, layer, batch, addresses, addresses + cpu->num_experts,
                      addresses + 2 * cpu->num_experts, .num_down_items = (layer->hidden + DOWN_ROWS - 1) / DOWN_ROWS};
    int64_t num_pairs = batch->num_tokens * batch->top_k;
    size_t needed = lay_out(&job, NULL, cpu->num_experts, num_pairs);
    if (needed > cpu->scratch_bytes) {
        free(cpu->scratch);
        cpu->scratch_bytes = (cpu->scratch = aligned_alloc(64, needed)) ? needed : 0;
        if (!cpu->scratch) return ENOMEM;
    }
    lay_out(&job, cpu->scratch, cpu->num_experts, num_pairs);
    sort_pairs(&job, cpu->num_experts);
    if (!job.num_used) return memset(batch->out, 0, batch->num_tokens * layer->hidden * sizeof(float)), 0;
    if (job.num_tokens == 1) quantize_tokens(&job, &(struct claim){.end = 1});
    else team_run(cpu->team, job.num_tokens, 1, MOST_CLAIM_FLOOR, quantize_tokens, &job);
    int error = run_phase(&job, job.num_used * layer->width, layer->gate.row_bytes + layer->up.row_bytes, gated_rows);
    if (error) return error;
    return run_phase(&job, job.num_down_items, job.num_used * DOWN_ROWS * layer->down.row_bytes, down_rows);
}

struct cpu *strata_cpu_start(const struct cpu_layer *layers, int num_experts, int num_threads) {
    struct cpu *cpu = malloc(sizeof *cpu);
    *cpu = (struct cpu){team_start(num_threads), layers, num_experts, NULL, 0};
    return cpu;
}

void strata_cpu_allow(struct cpu *cpu, int num_threads) {
    team_allow(cpu->team, num_threads);
}

void strata_cpu_stop(struct cpu *cpu) {
    team_stop(cpu->team);
    free(cpu->scratch);
    free(cpu);
}

enum { READ_BYTES = 1 << 20, READ_AHEAD_BYTES = 4096 };

static void read_chunk(void *context, const struct claim *claim) {
    const uint64_t *words = (const uint64_t *)context + (size_t)claim->first * (READ_BYTES / 8);
    uint64_t sum = 0;
    for (int i = 0; i < READ_BYTES / 8; i += 8) {
        __builtin_prefetch((const char *)(words + i) + READ_AHEAD_BYTES, 0, 2);
        sum += words[i];
    }
    __asm__ volatile("" : : "r"(sum));
}

// Only pulls every cache line in, with the same threads: the ceiling that experts are measured against.
int strata_cpu_read(struct cpu *cpu, void *memory, int64_t num_bytes) {
    return team_run(cpu->team, num_bytes / READ_BYTES, 1, 1, read_chunk, memory);
}

struct team *cpu_team(struct cpu *cpu) { return cpu->team; }
