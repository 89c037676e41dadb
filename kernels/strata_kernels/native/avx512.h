// What the AVX-512 dot products share. dot_products.py chooses them, on CPUs that have every extension named here.
//
// A row is taken in groups of 128 or 256 columns. A group's byte products gather in sixteen 32-bit lanes, and the
// input is ordered so that lane i sums the i-th sixteenth of the columns, or other columns with the same scales.
#pragma once
#include "native.h"
#include <immintrin.h>

#define AVX512 __attribute__((target("avx512f,avx512bw,avx512vl,avx512vnni,avx512vbmi")))
#define INLINE AVX512 __attribute__((always_inline)) static inline

// Constant vectors whose element i is F(i).
#define EACH_4(F, i) F((i)), F((i + 1)), F((i + 2)), F((i + 3))
#define EACH_8(F, i) EACH_4(F, i), EACH_4(F, i + 4)
#define EACH_16(F, i) EACH_8(F, i), EACH_8(F, i + 8)
#define EACH_32(F, i) EACH_16(F, i), EACH_16(F, i + 16)
#define VECTOR(type, ...) ((__m512i)(type __attribute__((vector_size(64)))){__VA_ARGS__})
#define BYTES(F) VECTOR(uint8_t, EACH_32(F, 0), EACH_32(F, 32))
#define WORDS(F) VECTOR(uint16_t, EACH_32(F, 0))
#define DWORDS(F) VECTOR(uint32_t, EACH_16(F, 0))
#define QWORDS(F) VECTOR(uint64_t, EACH_8(F, 0))

enum { EVEN_LANES = 0x5555, ODD_LANES = 0xAAAA };
enum { A_AND_B_OR_C = 0xEA, B_IF_A_ELSE_C = 0xCA };  // truth tables of vpternlog

// One group of a quantized input: signed bytes, with a scale for each 32.
struct input {
    __m512 scales;   // by lane. For types with minimums, an odd lane has the sum of its own and its neighbour's values instead
    __m512i starts;  // what each lane starts from, to cancel the code that stands for zero
    __m512i values[];
};

// The 64 bytes at `at` of a group that has `num_bytes`. Past its end, which may end a mapping, they are zero.
INLINE __m512i load(const char *group, int64_t num_bytes, int at) {
    int64_t count = num_bytes - at;
    if (count >= 64) return _mm512_loadu_si512(group + at);
    return _mm512_maskz_loadu_epi8(count > 0 ? (1ULL << count) - 1 : 0, group + at);
}

INLINE __m512 low_halves(__m512i halves) { return _mm512_cvtph_ps(_mm512_castsi512_si256(halves)); }

INLINE __m512 add_scaled(__m512 sums, __m512i products, __m512 scales, const struct input *input) {
    return _mm512_fmadd_ps(_mm512_cvtepi32_ps(products), _mm512_mul_ps(scales, input->scales), sums);
}

// `factors` has a scale in each even lane, and the minimum that goes with it in the next.
INLINE __m512 add_with_minimums(__m512 sums, __m512i products, __m512 factors, const struct input *input) {
    __m512 twin_sums = _mm512_cvtepi32_ps(_mm512_add_epi32(products, _mm512_srli_epi64(products, 32)));
    return _mm512_fmadd_ps(_mm512_mask_mul_ps(input->scales, EVEN_LANES, twin_sums, input->scales), factors, sums);
}

typedef __m512 (*add_group_fn)(__m512 sums, const char *group, int64_t num_bytes, const struct input *, const void *);

// Prefetches are spread through the loop: in a burst they would wait for fill buffers, and the arithmetic with them.
INLINE float dot_groups(const struct cpu_matrix *matrix, const char *row, const char *input, const char *ahead,
                        add_group_fn add_group, int group_bytes, int group_columns) {
    __m512 sums = _mm512_setzero_ps();
    const void *tables = matrix->helper;
    int64_t left = matrix->row_bytes;
    int input_bytes = group_columns + (group_columns + 255) / 256 * sizeof(struct input);
    for (; left >= group_bytes; left -= group_bytes, row += group_bytes, ahead += group_bytes, input += input_bytes) {
        prefetch(ahead, group_bytes);
        sums = add_group(sums, row, group_bytes, (const struct input *)input, tables);
    }
    if (left) {
        prefetch(ahead, left);
        sums = add_group(sums, row, left, (const struct input *)input, tables);
    }
    return _mm512_reduce_add_ps(sums);
}

#define DEFINE_DOT(type, group_bytes, group_columns, factor)                                                       \
    AVX512 void strata_avx512_dot_##type(const struct cpu_matrix *matrix, const char *row,                         \
                                         const char *const *inputs, int count, float *results, const char *ahead) { \
        for (int i = 0; i < count; i++)                                                                            \
            results[i] = factor * dot_groups(matrix, row, inputs[i], ahead, add_##type, group_bytes, group_columns); \
    }
