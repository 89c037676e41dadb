// Matrices that a file holds otherwise than kernels take them: with their scales, factor or biases apart, transposed, or
// interleaved. Bits are only moved. Nothing is rounded.
#include "native.h"
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { DIRECT_BLOCK = 4096 };

struct span {
    char *buffer;
    const uint8_t *bytes;
};

static int read_span(struct span *span, int fd, int64_t offset, int64_t num_bytes, int drops_cache) {
    int64_t skew = offset % DIRECT_BLOCK, needed = skew + num_bytes, asked = roundup(needed, DIRECT_BLOCK);
    if (!(span->buffer = aligned_alloc(DIRECT_BLOCK, asked))) return ENOMEM;
    span->bytes = (const uint8_t *)span->buffer + skew;
    for (int64_t done = 0; done < needed;) {
        ssize_t got = TEMP_FAILURE_RETRY(pread(fd, span->buffer + done, asked - done, offset - skew + done));
        if (got <= 0) return got < 0 ? errno : ENODATA;
        done += got;
        if (done < needed && done % DIRECT_BLOCK && fcntl(fd, F_GETFL) & O_DIRECT) return ENODATA;
    }
    if (drops_cache) posix_fadvise(fd, offset - skew, asked, POSIX_FADV_DONTNEED);
    return 0;
}

typedef uint64_t two_words __attribute__((vector_size(16)));

// Safetensors pair neighbouring codes in a byte. ggml pairs each of a run's first half with one of its second.
static inline two_words pair_halves(two_words nibbles) {
    static const uint64_t masks[3] = {0x00000000FFFF0000, 0x0000FF000000FF00, 0x00F000F000F000F0};
    for (int i = 0, shift = 16; i < 3; i++, shift /= 2) {
        two_words swapped = (nibbles ^ nibbles >> shift) & masks[i];
        nibbles ^= swapped ^ swapped << shift;
    }
    return nibbles;
}

static void pack_nvfp4(const uint8_t *codes, const uint8_t *scales, int64_t num_blocks, char *out) {
    for (; num_blocks--; codes += 32, scales += 4, out += 36) {
        two_words runs[2];
        memcpy(runs, codes, 32);
        runs[0] = pair_halves(runs[0]), runs[1] = pair_halves(runs[1]);
        memcpy(out, scales, 4), memcpy(out + 4, runs, 32);
    }
}

static void pack_mxfp4(const uint8_t *codes, const uint8_t *scales, int64_t num_blocks, char *out) {
    for (; num_blocks--; codes += 16, out += 17) {
        uint32_t octets[4];
        memcpy(octets, codes, 16);
        two_words run = {octets[0] | (uint64_t)octets[2] << 32, octets[1] | (uint64_t)octets[3] << 32};
        run = pair_halves(run);
        *out = *scales++, memcpy(out + 1, &run, 16);
    }
}

static float scale_at(const uint8_t *scales, int64_t index, int dtype) {
    uint16_t half;
    float scale;
    if (dtype == FLOAT32) return memcpy(&scale, scales + 4 * index, 4), scale;
    memcpy(&half, scales + 2 * index, 2);
    return widen_half(half, dtype);
}

static int64_t stored_rows(const struct stored_matrix *matrix) {
    return matrix->part == WHOLE ? matrix->num_rows : 2 * matrix->num_rows;
}

static void pack_fp8(const struct stored_matrix *matrix, const uint8_t *codes, const uint8_t *scales, int first,
                     char *out) {
    int64_t size = matrix->block_weights, across = howmany(matrix->num_columns, matrix->tile_columns);
    codes += first * matrix->num_columns;
    for (int64_t row = first; row < first + matrix->num_rows; row++) {
        int64_t first_tile = row / matrix->tile_rows * across;
        for (int64_t column = 0; column < matrix->num_columns; column += size, codes += size, out += size + 4) {
            float scale = scale_at(scales, first_tile + column / matrix->tile_columns, matrix->scale_dtype);
            memcpy(out, codes, size), memcpy(out + size, &scale, 4);
        }
    }
}

// Its scales are transposed too.
static void pack_transposed_fp8(const struct stored_matrix *matrix, const uint8_t *codes, const uint8_t *scales,
                                int first, char *out) {
    int64_t size = matrix->block_weights, per_row = matrix->num_columns / size, all_rows = stored_rows(matrix);
    for (int64_t block = 0; block < per_row; block++, codes += size * all_rows) {
        int64_t first_tile = block * size / matrix->tile_columns * howmany(all_rows, matrix->tile_rows);
        for (int64_t row = first; row < first + matrix->num_rows; row++) {
            char *own = out + ((row - first) * per_row + block) * (size + 4);
            for (int64_t column = 0; column < size; column++) own[column] = codes[column * all_rows + row];
            float scale = scale_at(scales, first_tile + row / matrix->tile_rows, matrix->scale_dtype);
            memcpy(own + size, &scale, 4);
        }
    }
}

// The file has [columns][the rows of gate and up, or of the whole].
static inline void transpose(const struct stored_matrix *matrix, const uint8_t *items, int size, int step, char *out) {
    int64_t rows = matrix->num_rows, columns = matrix->num_columns, all_rows = stored_rows(matrix);
    for (int64_t first = 0; first < columns; first += 32)
        for (int64_t row = 0; row < rows; row++)
            for (int64_t column = first; column < MIN(first + 32, columns); column++)
                memcpy(out + (row * columns + column) * size, items + (column * all_rows + row * step) * size, size);
}

// Of the file's rows, it takes each `step`th from `first` on. Only MXFP4 and transposed floats come interleaved.
static void pack(const struct stored_matrix *matrix, const uint8_t *codes, const uint8_t *scales, int first, int step,
                 char *out) {
    int64_t per_row = matrix->num_columns / matrix->block_weights;
    if (matrix->packing == MXFP4_APART)
        for (int64_t row = 0, at = first * per_row; row < matrix->num_rows; row++, at += step * per_row)
            pack_mxfp4(codes + 16 * at, scales + at, per_row, out + 17 * row * per_row);
    else if (matrix->packing == NVFP4_APART) pack_nvfp4(codes, scales, matrix->num_rows * per_row, out);
    else if (matrix->packing == FP8_APART) pack_fp8(matrix, codes, scales, first, out);
    else if (matrix->packing == TRANSPOSED_FP8) pack_transposed_fp8(matrix, codes, scales, first, out);
    else if (matrix->packing == IN_BLOCKS) memcpy(out, codes, matrix->num_bytes);
    else if (matrix->block_bytes == 2) transpose(matrix, codes + 2 * first, 2, step, out);
    else transpose(matrix, codes + 4 * first, 4, step, out);
}

static void write_ending(const struct stored_matrix *matrix, const uint8_t *biases, int first, int step, char *out) {
    out += matrix->num_rows * matrix->num_columns / matrix->block_weights * matrix->block_bytes;
    if (matrix->has_factor) {
        uint32_t factor[FACTOR_BYTES / 4] = {matrix->factor_bits};
        out = mempcpy(out, factor, FACTOR_BYTES);
    }
    for (int64_t row = 0; biases && row < matrix->num_rows; row++) {
        float bias = scale_at(biases, first + row * step, matrix->bias_dtype);
        memcpy(out + 4 * row, &bias, 4);
    }
}

int strata_read_stored(const struct stored_matrix *matrix, char *out, char *up_out, int drops_cache) {
    if (matrix->part == ODD_ROWS || matrix->part == SECOND_HALF) return 0;
    struct span codes = {0}, scales = {0}, biases = {0};
    int error = read_span(&codes, matrix->fd, matrix->offset, matrix->num_bytes, drops_cache);
    if (!error && matrix->scales_bytes)
        error = read_span(&scales, matrix->scales_fd, matrix->scales_offset, matrix->scales_bytes, drops_cache);
    if (!error && matrix->biases_bytes)
        error = read_span(&biases, matrix->biases_fd, matrix->biases_offset, matrix->biases_bytes, drops_cache);
    for (int is_up = 0; !error && is_up <= (matrix->part != WHOLE); is_up++) {
        int step = matrix->part == EVEN_ROWS ? 2 : 1, first = is_up * (step == 2 ? 1 : matrix->num_rows);
        pack(matrix, codes.bytes, scales.bytes, first, step, is_up ? up_out : out);
        write_ending(matrix, biases.bytes, first, step, is_up ? up_out : out);
    }
    free(codes.buffer), free(scales.buffer), free(biases.buffer);
    return error;
}
