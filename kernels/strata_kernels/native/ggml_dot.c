// ggml's dot products, which do not prefetch. A long row is taken in pieces, so that prefetches come in short bursts.
#include "native.h"

enum { PIECE_COLUMNS = 512 };  // whole blocks of every type

typedef void (*ggml_dot_fn)(int count, float *result, size_t, const void *row, size_t, const void *input, size_t, int);

static float dot_one(const struct cpu_matrix *matrix, const char *row, const char *input, const char *ahead) {
    ggml_dot_fn dot = (ggml_dot_fn)matrix->helper;
    int64_t count = matrix->num_columns, at = 0;
    float sum = 0, piece;
    if (count >= 2 * PIECE_COLUMNS) {
        int64_t row_step = matrix->row_bytes * PIECE_COLUMNS / count;
        int64_t input_step = matrix->input_bytes * PIECE_COLUMNS / count;
        for (; count >= 2 * PIECE_COLUMNS; count -= PIECE_COLUMNS, at += row_step, input += input_step, sum += piece) {
            prefetch(ahead + at, row_step);
            dot(PIECE_COLUMNS, &piece, 0, row + at, 0, input, 0, 1);
        }
    }
    prefetch(ahead + at, matrix->row_bytes - at);
    dot(count, &piece, 0, row + at, 0, input, 0, 1);
    return sum + piece;
}

void strata_ggml_dot(const struct cpu_matrix *matrix, const char *row, const char *const *inputs, int count,
                     float *results, const char *ahead) {
    for (int i = 0; i < count; i++) results[i] = dot_one(matrix, row, inputs[i], ahead);
}
