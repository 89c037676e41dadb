// Quantizes inputs for the AVX-512 dot products, in the order in which each type's codes come out of its blocks.
#if defined(__x86_64__)
#include "avx512.h"

// Returns the scale.
INLINE float quantize_32(const float *values, __m128i *codes) {
    __m512 low = _mm512_loadu_ps(values), high = _mm512_loadu_ps(values + 16);
    float largest = _mm512_reduce_max_ps(_mm512_max_ps(_mm512_abs_ps(low), _mm512_abs_ps(high)));
    __m512 factor = _mm512_set1_ps(largest > 1e-30f ? 127 / largest : 0);
    codes[0] = _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(_mm512_mul_ps(low, factor)));
    codes[1] = _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(_mm512_mul_ps(high, factor)));
    return largest * (1.f / 127);
}

struct layout {
    int num_vectors, run;  // a group's columns are dealt out to its vectors in runs of this many
    int zero;              // the weights' code for zero
    int has_minimums;
    float lane_factors[4];  // with minimums: constants for lanes 4i to 4i + 3
};

INLINE void quantize(const float *values, char *groups, int64_t count, struct layout layout) {
    int num_vectors = layout.num_vectors, run = layout.run;
#define COLUMN(i) i / run * run * num_vectors + i % run
#define SCALE_OF_LANE(i) i * num_vectors / 8
#define LANE_FACTOR(i) layout.lane_factors[i % 4]
    for (; count > 0; count -= 64 * num_vectors, values += 64 * num_vectors) {
        union { __m128i parts[16]; __m512i vectors[4]; } codes = {0};
        float scales[16] = {0};
        for (int i = 0; i < 2 * num_vectors && 32 * i < count; i++)
            scales[i] = quantize_32(values + 32 * i, codes.parts + 2 * i);
        struct input *input = (struct input *)groups;
        __m512i sums = _mm512_setzero_si512();
        for (int i = 0; i < num_vectors; i++) {
            __m512i columns = _mm512_add_epi8(BYTES(COLUMN), _mm512_set1_epi8(i * run));
            __m512i low = _mm512_permutex2var_epi8(codes.vectors[0], columns, codes.vectors[1]);
            __m512i high = _mm512_permutex2var_epi8(codes.vectors[2], columns, codes.vectors[3]);
            input->values[i] = _mm512_mask_blend_epi8(_mm512_movepi8_mask(columns), low, high);
            sums = _mm512_dpbusd_epi32(sums, _mm512_set1_epi8(1), input->values[i]);
        }
        input->starts = _mm512_mullo_epi32(sums, _mm512_set1_epi32(-layout.zero));
        input->scales = _mm512_permutexvar_ps(DWORDS(SCALE_OF_LANE), _mm512_loadu_ps(scales));
        if (layout.has_minimums) {
            __m512 twin_sums = _mm512_cvtepi32_ps(_mm512_add_epi32(sums, _mm512_slli_epi64(sums, 32)));
            __m512 scaled = _mm512_mask_mul_ps(input->scales, ODD_LANES, input->scales, twin_sums);
            input->scales = _mm512_mul_ps(scaled, (__m512)VECTOR(float, EACH_16(LANE_FACTOR, 0)));
        }
        groups += sizeof *input + 64 * num_vectors;
    }
}

#define DEFINE_QUANTIZE(name, ...)                                                                                 \
    AVX512 void strata_avx512_quantize_##name(const float *values, void *groups, int64_t count) {                  \
        quantize(values, groups, count, (struct layout){__VA_ARGS__});                                             \
    }

// Q4_K subtracts its minimums, and its dot product leaves high nibbles where they are, sixteen times too large.
DEFINE_QUANTIZE(q4_k, .num_vectors = 4, .run = 8, .has_minimums = 1, .lane_factors = {1, -1, 1. / 16, -1})
DEFINE_QUANTIZE(q5_1, .num_vectors = 2, .run = 16, .has_minimums = 1, .lane_factors = {1, 1, 1, 1})
DEFINE_QUANTIZE(bytes, .num_vectors = 2, .run = 16, .zero = 128)
DEFINE_QUANTIZE(quads, .num_vectors = 4, .run = 1, .zero = 1)
#endif
