// AVX2 dot products of the types that index a grid of points. quants/grid_blocks.py has the layouts.
// Points are loaded one by one: gathers are slow on AMD, on efficiency cores, and under Intel's fix for Downfall.
#if defined(__x86_64__)
#include "avx2.h"

#define BLEND(low, high, mask) _mm256_blend_epi32(low, high, mask)

// `POINT(u)` is the address of unit u's eight magnitudes.
#define OCTETS(POINT)                                                                                              \
    BLEND(BLEND(broadcast_qword(POINT(0)), broadcast_qword(POINT(1)), 0x0C),                                       \
          BLEND(broadcast_qword(POINT(2)), broadcast_qword(POINT(3)), 0xC0), 0xF0)

// `POINT(u, 0)` and `POINT(u, 1)` are the addresses of four each.
#define QUADS_OF(POINT, u) BLEND(broadcast_dword(POINT(u, 0)), broadcast_dword(POINT(u, 1)), 0xAA)
#define QUADS(POINT)                                                                                               \
    BLEND(BLEND(QUADS_OF(POINT, 0), QUADS_OF(POINT, 1), 0x0C),                                                           \
          BLEND(QUADS_OF(POINT, 2), QUADS_OF(POINT, 3), 0xC0), 0xF0)

// Both halves of `bits` have a byte of signs for each octet of the group.
INLINE void set_signs(struct weights *weights, __m256i bits) {
    // The sum passes 127 if the bit is set, and is not zero otherwise.
    __m256i rest = _mm256_set1_epi64x(0x01406070787C7E7F);
    UNROLLED for (int k = 0; k < 4; k++) weights->signs[k] = _mm256_add_epi8(spread_bits(bits, k, 4), rest);
    weights->has_signs = 1;
}

INLINE __m256i half_twice(__m256i both, int half) {
    return half ? _mm256_permute4x64_epi64(both, 0xEE) : _mm256_permute4x64_epi64(both, 0x44);
}

// Each byte has seven signs, and gets an eighth that makes their count even.
INLINE __m256i with_eighth_signs(__m256i bits) {
    __m256i parities = _mm256_broadcastsi128_si256(_mm_set_epi64x(0x0080800080000080, 0x8000008000808000));
    return bits | _mm256_shuffle_epi8(parities, (bits ^ _mm256_srli_epi16(bits, 4)) & _mm256_set1_epi8(15));
}

// From a word for each unit, which starts with four times seven signs.
INLINE __m256i signs_of_words(__m256i words) {
    __m256i shorts = _mm256_blend_epi16(words, _mm256_slli_epi32(words, 2), 0xAA);
    __m256i high = _mm256_add_epi16(shorts, shorts) & _mm256_set1_epi16(0x7F00);
    return with_eighth_signs((shorts & _mm256_set1_epi16(0x007F)) | high);
}

// The block's factor times 2n + 1, where n is in bits 1 to 4 of each lane.
INLINE __m256 odd_scales(const char *block, __m256i nibbles, float factor) {
    __m256i odd = (nibbles & _mm256_set1_epi32(30)) | _mm256_set1_epi32(1);
    return _mm256_cvtepi32_ps(odd) * (broadcast_half(block) * factor);
}

// Byte u, in each of the four shorts of qword u.
INLINE __m256i byte_of_each_unit(const char *bytes) {
#define SHORTS(u) 0x8000800080008000 + 0x0001000100010001 * u
    return _mm256_shuffle_epi8(broadcast_dword(bytes), _mm256_setr_epi64x(SHORTS(0), SHORTS(1), SHORTS(2), SHORTS(3)));
}

// From a byte for each unit of the group, with a nibble n for each sixteen weights: 2n + 1.
INLINE void set_multipliers(struct weights *weights, const char *block, const char *nibbles) {
    __m256i bytes = byte_of_each_unit(nibbles);
    __m256i doubled[2] = {_mm256_add_epi16(bytes, bytes), _mm256_srli_epi16(bytes, 3)};
    UNROLLED for (int i = 0; i < 2; i++)
        weights->multipliers[i] = (doubled[i] & _mm256_set1_epi16(30)) | _mm256_set1_epi16(1);
    weights->has_multipliers = 1, weights->scales = broadcast_half(block) * 0.125f;
}

INLINE void add_iq2_xxs(struct products *products, const char *block, const void *table) {
    __m256 pairs[2] = {_mm256_loadu_ps((const void *)(block + 2)), _mm256_loadu_ps((const void *)(block + 34))};
    __m256i words = _mm256_permute4x64_epi64((__m256i)_mm256_shuffle_ps(pairs[0], pairs[1], 0xDD), 0xD8);
    __m256i signs = signs_of_words(words);
    __m256 scales = odd_scales(block, _mm256_srli_epi32(words, 27), 0.125f);
    UNROLLED for (int group = 0; group < 2; group++) {
        struct weights weights = {.largest_code = 43, .scales = of_group(scales, group)};
#define POINT(u) (const uint64_t *)table + (uint8_t)block[2 + 32 * group + 8 * u + k]
        UNROLLED for (int k = 0; k < 4; k++) weights.codes[k] = OCTETS(POINT);
#undef POINT
        set_signs(&weights, half_twice(signs, group));
        add_group(products, &weights);
    }
}

INLINE void index_iq2_xs(const char *block, __m256i *indices) {
    UNROLLED for (int group = 0; group < 2; group++)
        indices[group] = load_32(block + 2 + 32 * group) & _mm256_set1_epi16(511);
}

INLINE void add_iq2_xs(struct products *products, const char *block, const void *table) {
    __m256i first = _mm256_srli_epi16(load_32(block + 2), 9), second = _mm256_srli_epi16(load_32(block + 34), 9);
    __m256i signs = with_eighth_signs(_mm256_permute4x64_epi64(_mm256_packus_epi16(first, second), 0xD8));
    UNROLLED for (int group = 0; group < 2; group++) {
        struct weights weights = {.largest_code = 43};
#define POINT(u) (const uint64_t *)table + products->indices[16 * group + 4 * u + k]
        UNROLLED for (int k = 0; k < 4; k++) weights.codes[k] = OCTETS(POINT);
        set_signs(&weights, half_twice(signs, group));
        set_multipliers(&weights, block, block + 66 + 4 * group);
        add_group(products, &weights);
    }
}

INLINE void index_iq2_s(const char *block, __m256i *indices) {
    UNROLLED for (int group = 0; group < 2; group++) {
        __m256i high = byte_of_each_unit(block + 66 + 4 * group);
        high = _mm256_mullo_epi16(high, _mm256_set1_epi64x(0x0004001000400100)) & _mm256_set1_epi16(0x300);
        indices[group] = _mm256_cvtepu8_epi16(load_16(block + 2 + 16 * group)) | high;
    }
}

INLINE void add_iq2_s(struct products *products, const char *block, const void *table) {
    UNROLLED for (int group = 0; group < 2; group++) {
        struct weights weights = {.largest_code = 43};
        UNROLLED for (int k = 0; k < 4; k++) weights.codes[k] = OCTETS(POINT);
#undef POINT
        set_signs(&weights, _mm256_broadcastsi128_si256(load_16(block + 34 + 16 * group)));
        set_multipliers(&weights, block, block + 74 + 4 * group);
        add_group(products, &weights);
    }
}

INLINE void add_iq3_xxs(struct products *products, const char *block, const void *table) {
    __m256i words = load_32(block + 66), signs = signs_of_words(words);
    __m256 scales = odd_scales(block, _mm256_srli_epi32(words, 27), 0.25f);
    UNROLLED for (int group = 0; group < 2; group++) {
        struct weights weights = {.largest_code = 62, .scales = of_group(scales, group)};
#define POINT(u, i) (const uint32_t *)table + (uint8_t)block[2 + 32 * group + 8 * u + 2 * k + i]
        UNROLLED for (int k = 0; k < 4; k++) weights.codes[k] = QUADS(POINT);
#undef POINT
        set_signs(&weights, half_twice(signs, group));
        add_group(products, &weights);
    }
}

INLINE void index_iq3_s(const char *block, __m256i *indices) {
    UNROLLED for (int group = 0; group < 2; group++) {
        __m256i bits = spread_bits(broadcast_dword(block + 66 + 4 * group), 0, 1);
        __m256i low = load_32(block + 2 + 32 * group), high = _mm256_min_epu8(bits, _mm256_set1_epi8(1));
        indices[2 * group] = _mm256_unpacklo_epi8(low, high);  // units 0 and 2
        indices[2 * group + 1] = _mm256_unpackhi_epi8(low, high);
    }
}

INLINE void add_iq3_s(struct products *products, const char *block, const void *table) {
    __m256i nibbles = _mm256_srlv_epi32(broadcast_dword(block + 106), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    __m256 scales = odd_scales(block, _mm256_add_epi32(nibbles, nibbles), 1);
    UNROLLED for (int group = 0; group < 2; group++) {
        struct weights weights = {.largest_code = 15, .scales = of_group(scales, group)};
#define POINT(u, i) (const uint32_t *)table + products->indices[32 * group + u % 2 * 16 + u / 2 * 8 + 2 * k + i]
        UNROLLED for (int k = 0; k < 4; k++) weights.codes[k] = QUADS(POINT);
        set_signs(&weights, _mm256_broadcastsi128_si256(load_16(block + 74 + 16 * group)));
        add_group(products, &weights);
    }
}

DEFINE_DOT(iq2_xxs, 66, 256, NULL)
DEFINE_DOT(iq2_xs, 74, 256, index_iq2_xs)
DEFINE_DOT(iq2_s, 82, 256, index_iq2_s)
DEFINE_DOT(iq3_xxs, 98, 256, NULL)
DEFINE_DOT(iq3_s, 110, 256, index_iq3_s)
#endif
