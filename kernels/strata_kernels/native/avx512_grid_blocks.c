// AVX-512 dot products of the types that index a grid of points. quants/grid_blocks.py has the layouts.
// A block's 256 weights become four vectors: byte i of vector k is weight 4i + k. Byte shuffles stand in for gathers.
#if defined(__x86_64__)
#include "avx512.h"

// Made by dot_products.py. Each half of a point is a byte, in which each coordinate is the number of its level.
struct grid {
    __m512i levels[3];  // by six bits of such a byte: the level that their first, second or third field names
    __m512i halves[];   // every point's first half, then every point's second
};

INLINE __m512i look_up_256(const __m512i *table, __m512i indices) {
    __mmask64 bit_6 = _mm512_test_epi8_mask(indices, _mm512_set1_epi8(64)), bit_7 = _mm512_movepi8_mask(indices);
    __mmask64 both = _mm512_cmpge_epu8_mask(indices, _mm512_set1_epi8(-64));
    __m512i found = _mm512_permutexvar_epi8(indices, table[0]);
    found = _mm512_mask_permutexvar_epi8(found, bit_6, indices, table[1]);
    found = _mm512_mask_permutexvar_epi8(found, bit_7, indices, table[2]);
    return _mm512_mask_permutexvar_epi8(found, both, indices, table[3]);
}

INLINE __m512i look_up_512(const __m512i *table, __m512i indices, __mmask64 bit_8) {
    return _mm512_mask_blend_epi8(bit_8, look_up_256(table, indices), look_up_256(table + 4, indices));
}

INLINE __m512i look_up_1024(const __m512i *table, __m512i indices, __mmask64 bit_8, __mmask64 bit_9) {
    return _mm512_mask_blend_epi8(bit_9, look_up_512(table, indices, bit_8), look_up_512(table + 8, indices, bit_8));
}

// Adds vector k's products. Bytes 2j and 2j + 1 of `signs` both hold the signs of weights 8j to 8j + 7.
INLINE __m512i multiply(__m512i products, int k, __m512i fields, __m512i levels, __m512i signs,
                        const struct input *input) {
    __mmask64 is_negative = _mm512_test_epi8_mask(signs, _mm512_set1_epi16(0x1001 << k));
    __m512i values = _mm512_mask_sub_epi8(input->values[k], is_negative, _mm512_setzero_si512(), input->values[k]);
    return _mm512_dpbusd_epi32(products, _mm512_permutexvar_epi8(fields, levels), values);
}

INLINE __m512i multiply_iq3(__m512i first, __m512i second, __m512i signs, const struct input *input,
                            const struct grid *grid) {
    __m512i products = _mm512_setzero_si512();
    for (int k = 0; k < 4; k++)
        products = multiply(products, k, k < 2 ? first : second, grid->levels[k % 2], signs, input);
    return products;
}

// The block's factor times 2n + 1, where n is in bits 1 to 4 of each lane.
INLINE __m512 scales_of(const char *block, __m512i nibbles) {
    __m512i odd = _mm512_ternarylogic_epi32(nibbles, _mm512_set1_epi32(30), _mm512_set1_epi32(1), A_AND_B_OR_C);
    return _mm512_mul_ps(_mm512_cvtepi32_ps(odd), _mm512_cvtph_ps(_mm256_broadcastw_epi16(_mm_loadu_si16(block))));
}

INLINE __m512 add_iq3_xxs(__m512 sums, const char *block, int64_t num_bytes, const struct input *input,
                          const void *tables) {
#define UNIT_WORD(i) 8 + i / 2
#define SEVEN_SIGNS(i) i / 2 % 4 * 7
#define EVEN_SIGNS(i) i | __builtin_parity(i) << 7
#define EVEN_SIGNS_FROM_64(i) EVEN_SIGNS((i + 64))
    const struct grid *grid = tables;
    __m512i indices = _mm512_loadu_si512(block + 2);
    __m512i words = _mm512_permutexvar_epi32(DWORDS(UNIT_WORD), _mm512_loadu_si512(block + 34));
    __m512i stored = _mm512_multishift_epi64_epi8(BYTES(SEVEN_SIGNS), words);
    __m512i signs = _mm512_permutex2var_epi8(BYTES(EVEN_SIGNS), stored, BYTES(EVEN_SIGNS_FROM_64));
    __m512i first = look_up_256(grid->halves, indices), second = look_up_256(grid->halves + 4, indices);
    __m512 scales = scales_of(block, _mm512_srli_epi32(words, 27));
    return add_scaled(sums, multiply_iq3(first, second, signs, input, grid), scales, input);
}

INLINE __m512 add_iq3_s(__m512 sums, const char *block, int64_t num_bytes, const struct input *input,
                        const void *tables) {
#define SIGNS_FROM_28(i) 28 + i / 2
#define NIBBLE_PER_UNIT(i) (i / 2 * 4 + 31) % 32
    const struct grid *grid = tables;
    __mmask64 bit_8;
    __builtin_memcpy(&bit_8, block + 66, 8);
    __m512i indices = _mm512_loadu_si512(block + 2);
    __m512i signs = _mm512_permutexvar_epi8(BYTES(SIGNS_FROM_28), _mm512_loadu_si512(block + 46));
    __m512i first = look_up_512(grid->halves, indices, bit_8), second = look_up_512(grid->halves + 8, indices, bit_8);
    __m512i nibbles = _mm512_rorv_epi32(_mm512_broadcastd_epi32(_mm_loadu_si32(block + 106)), DWORDS(NIBBLE_PER_UNIT));
    return add_scaled(sums, multiply_iq3(first, second, signs, input, grid), scales_of(block, nibbles), input);
}

// Byte i of `fields` has the levels of weights 4i to 4i + 3.
INLINE __m512 add_iq2_s_block(__m512 sums, const char *block, __m512i fields, const struct input *input,
                              const struct grid *grid) {
#define SIGNS_FROM_32(i) 32 + i / 2
#define NIBBLE_PER_LANE(i) (i * 4 + 63) % 64
    __m512i signs = _mm512_permutexvar_epi8(BYTES(SIGNS_FROM_32), _mm512_loadu_si512(block + 2));
    __m512i products = _mm512_setzero_si512();
    for (int k = 0; k < 3; k++) products = multiply(products, k, fields, grid->levels[k], signs, input);
    products = multiply(products, 3, _mm512_srli_epi16(fields, 2), grid->levels[2], signs, input);
    __m512i packed = _mm512_broadcastq_epi64(_mm_loadu_si64(block + 74));
    __m512i nibbles = _mm512_multishift_epi64_epi8(DWORDS(NIBBLE_PER_LANE), packed);
    return add_scaled(sums, products, scales_of(block, nibbles), input);
}

// A block has only 32 indices, so two share the look-up, in alternate qwords.
INLINE __m512 add_iq2_s(__m512 sums, const char *block, int64_t num_bytes, const struct input *input,
                        const void *tables) {
#define ALTERNATE(i) i / 2 + i % 2 * 8
#define HIGH_BITS_QWORD(i) 6 + i % 2 * 8
#define HIGH_BITS(i) i / 16 * 16 + i % 8 * 2
    const struct grid *grid = tables;
    const char *other = num_bytes > 82 ? block + 82 : block;
    __m512i indices =
        _mm512_permutex2var_epi64(_mm512_loadu_si512(block + 2), QWORDS(ALTERNATE), _mm512_loadu_si512(other + 2));
    __m512i high = _mm512_permutex2var_epi64(_mm512_loadu_si512(block + 18), QWORDS(HIGH_BITS_QWORD),
                                             _mm512_loadu_si512(other + 18));
    high = _mm512_multishift_epi64_epi8(BYTES(HIGH_BITS), high);
    __mmask64 bit_8 = _mm512_test_epi8_mask(high, _mm512_set1_epi8(1));
    __mmask64 bit_9 = _mm512_test_epi8_mask(high, _mm512_set1_epi8(2));
    __m512i first = look_up_1024(grid->halves, indices, bit_8, bit_9);
    __m512i second = look_up_1024(grid->halves + 16, indices, bit_8, bit_9);
    sums = add_iq2_s_block(sums, block, _mm512_unpacklo_epi8(first, second), input, grid);
    if (num_bytes <= 82) return sums;
    const struct input *other_input = (const struct input *)(input->values + 4);
    return add_iq2_s_block(sums, other, _mm512_unpackhi_epi8(first, second), other_input, grid);
}

DEFINE_DOT(iq3_xxs, 98, 256, 0.25f)
DEFINE_DOT(iq3_s, 110, 256, 1)
DEFINE_DOT(iq2_s, 164, 512, 0.125f)
#endif
