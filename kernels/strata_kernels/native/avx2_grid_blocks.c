// AVX2 dot products of the types that index a grid of points. quants/grid_blocks.py has the layouts.
// Points are loaded one by one: gathers are slow on AMD, on efficiency cores, and under Intel's fix for Downfall.
#if defined(__x86_64__)
#include "avx2.h"

// Indices of more than a byte are put together in vectors. The compiler would then extract them, more slowly than this.
#define READ_BACK(array) __asm__("" : "+m"(array))

#define BLEND(low, high, mask) _mm256_blend_epi32(low, high, mask)

// `POINT(u)` is the address of unit u's eight magnitudes.
#define OCTETS(POINT)                                                                                              \
    BLEND(BLEND(broadcast_qword(POINT(0)), broadcast_qword(POINT(1)), 0x0C),                                       \
          BLEND(broadcast_qword(POINT(2)), broadcast_qword(POINT(3)), 0xC0), 0xF0)

// `POINT(u, 0)` and `POINT(u, 1)` are the addresses of four each.
#define QUADS_OF(POINT, u) BLEND(broadcast_dword(POINT(u, 0)), broadcast_dword(POINT(u, 1)), 0xAA)
#define QUADS(POINT)                                                                                               \
    BLEND(BLEND(QUADS_OF(POINT, 0), QUADS_OF(POINT, 1), 0x0C), BLEND(QUADS_OF(POINT, 2), QUADS_OF(POINT, 3), 0xC0), 0xF0)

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
    __m256i parities = _mm256_setr_epi64x(0x8000008000808000, 0x0080800080000080, 0x8000008000808000, 0x0080800080000080);
    return bits | _mm256_shuffle_epi8(parities, (bits ^ _mm256_srli_epi16(bits, 4)) & _mm256_set1_epi8(15));
}

// From a word for each unit, which starts with four times seven signs.
INLINE __m256i signs_of_words(__m256i words) {
    __m256i shorts = _mm256_blend_epi16(words, _mm256_slli_epi32(words, 2), 0xAA);
    __m256i low = shorts & _mm256_set1_epi16(0x007F), high = _mm256_add_epi16(shorts, shorts) & _mm256_set1_epi16(0x7F00);
    return with_eighth_signs(low | high);
}

// The block's factor times 2n + 1, where n is in bits 1 to 4 of each lane.
INLINE __m256 odd_scales(const char *block, __m256i nibbles, float factor) {
    __m256i odd = (nibbles & _mm256_set1_epi32(30)) | _mm256_set1_epi32(1);
    return _mm256_cvtepi32_ps(odd) * (broadcast_half(block) * factor);
}

// From a byte for each unit of the group, with a nibble n for each sixteen weights: 2n + 1.
INLINE void set_multipliers(struct weights *weights, const char *block, const char *nibbles) {
#define SHORTS_OF(u) 0x8000800080008000 + 0x0001000100010001 * u
    __m256i places = _mm256_setr_epi64x(SHORTS_OF(0), SHORTS_OF(1), SHORTS_OF(2), SHORTS_OF(3));
    __m256i bytes = _mm256_shuffle_epi8(broadcast_dword(nibbles), places);
    __m256i doubled[2] = {_mm256_add_epi16(bytes, bytes), _mm256_srli_epi16(bytes, 3)};
    UNROLLED for (int i = 0; i < 2; i++) weights->multipliers[i] = (doubled[i] & _mm256_set1_epi16(30)) | _mm256_set1_epi16(1);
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

INLINE void add_iq2_xs(struct products *products, const char *block, const void *table) {
    __m256i shorts[2] = {load_32(block + 2), load_32(block + 34)};
    __m256i packed = _mm256_packus_epi16(_mm256_srli_epi16(shorts[0], 9), _mm256_srli_epi16(shorts[1], 9));
    __m256i signs = with_eighth_signs(_mm256_permute4x64_epi64(packed, 0xD8));
    union { __m256i vectors[2]; uint16_t each[32]; } indices;
    UNROLLED for (int group = 0; group < 2; group++) indices.vectors[group] = shorts[group] & _mm256_set1_epi16(511);
    READ_BACK(indices);
    UNROLLED for (int group = 0; group < 2; group++) {
        struct weights weights = {.largest_code = 43};
#define POINT(u) (const uint64_t *)table + indices.each[16 * group + 4 * u + k]
        UNROLLED for (int k = 0; k < 4; k++) weights.codes[k] = OCTETS(POINT);
        set_signs(&weights, half_twice(signs, group));
        set_multipliers(&weights, block, block + 66 + 4 * group);
        add_group(products, &weights);
    }
}

INLINE void add_iq2_s(struct products *products, const char *block, const void *table) {
    union { __m256i vectors[2]; uint16_t each[32]; } indices;
    UNROLLED for (int group = 0; group < 2; group++) {
        __m256i places = _mm256_setr_epi64x(SHORTS_OF(0), SHORTS_OF(1), SHORTS_OF(2), SHORTS_OF(3));
        __m256i high = _mm256_shuffle_epi8(broadcast_dword(block + 66 + 4 * group), places);
        high = _mm256_mullo_epi16(high, _mm256_set1_epi64x(0x0004001000400100)) & _mm256_set1_epi16(0x300);
        indices.vectors[group] = _mm256_cvtepu8_epi16(load_16(block + 2 + 16 * group)) | high;
    }
    READ_BACK(indices);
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

INLINE void add_iq3_s(struct products *products, const char *block, const void *table) {
    union { __m256i vectors[4]; uint16_t each[64]; } indices;
    UNROLLED for (int group = 0; group < 2; group++) {
        __m256i bits = spread_bits(broadcast_dword(block + 66 + 4 * group), 0, 1);
        __m256i low = load_32(block + 2 + 32 * group), high = _mm256_min_epu8(bits, _mm256_set1_epi8(1));
        indices.vectors[2 * group] = _mm256_unpacklo_epi8(low, high);  // units 0 and 2
        indices.vectors[2 * group + 1] = _mm256_unpackhi_epi8(low, high);
    }
    READ_BACK(indices);
    __m256i nibbles = _mm256_srlv_epi32(broadcast_dword(block + 106), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    __m256 scales = odd_scales(block, _mm256_add_epi32(nibbles, nibbles), 1);
    UNROLLED for (int group = 0; group < 2; group++) {
        struct weights weights = {.largest_code = 15, .scales = of_group(scales, group)};
#define POINT(u, i) (const uint32_t *)table + indices.each[32 * group + u % 2 * 16 + u / 2 * 8 + 2 * k + i]
        UNROLLED for (int k = 0; k < 4; k++) weights.codes[k] = QUADS(POINT);
        set_signs(&weights, _mm256_broadcastsi128_si256(load_16(block + 74 + 16 * group)));
        add_group(products, &weights);
    }
}

DEFINE_DOT(iq2_xxs, 66)
DEFINE_DOT(iq2_xs, 74)
DEFINE_DOT(iq2_s, 82)
DEFINE_DOT(iq3_xxs, 98)
DEFINE_DOT(iq3_s, 110)
#endif
