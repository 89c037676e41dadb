// AVX-512 dot products of the types with one scale per 32 or 64 weights. quants/small_blocks.py has the layouts.
// A group is four blocks, each in a quarter of a vector.
#if defined(__x86_64__)
#include "avx512.h"

INLINE __m512i multiply_two(__m512i start, __m512i first, __m512i second, const struct input *input) {
    return _mm512_dpbusd_epi32(_mm512_dpbusd_epi32(start, first, input->values[0]), second, input->values[1]);
}

INLINE __m512i with_fifth_bits(__m512i nibbles, __m512i heads, int first) {
#define TO_BIT_4(i) 32 + first + i % 16 - 4
    __m512i fifth = _mm512_multishift_epi64_epi8(BYTES(TO_BIT_4), heads) & _mm512_set1_epi8(16);
    return _mm512_ternarylogic_epi32(nibbles, _mm512_set1_epi8(15), fifth, A_AND_B_OR_C);
}

INLINE __m512 add_q5_1(__m512 sums, const char *group, int64_t num_bytes, const struct input *input, const void *none) {
#define QWORD_AT(at) (at) < 8 ? (at) : (at) + 4  // the two loads overlap by four
#define HEAD(i) QWORD_AT(i / 2 * 3)
#define CODES(i) QWORD_AT(i / 2 * 3 + 1 + i % 2)
#define FACTORS(i) i / 2 % 4 * 4
    __m512i front = load(group, num_bytes, 0), back = load(group, num_bytes, 32);
    __m512i heads = _mm512_permutex2var_epi64(front, QWORDS(HEAD), back);
    __m512i codes = _mm512_permutex2var_epi64(front, QWORDS(CODES), back);
    __m512i low = with_fifth_bits(codes, heads, 0), high = with_fifth_bits(_mm512_srli_epi16(codes, 4), heads, 16);
    __m512 factors = low_halves(_mm512_permutexvar_epi32(DWORDS(FACTORS), heads));
    return add_with_minimums(sums, multiply_two(_mm512_setzero_si512(), low, high, input), factors, input);
}

// Of 18-byte blocks. Even blocks' codes are whole dwords of a load at 2, and odd blocks' of one at 8.
INLINE __m512i codes_of_18(const char *group, int64_t num_bytes) {
#define CODES_OF_18(i) i / 8 * 9 + i / 4 % 2 * (16 + 3) + i % 4
    return _mm512_permutex2var_epi32(load(group, num_bytes, 2), DWORDS(CODES_OF_18), load(group, num_bytes, 8));
}

INLINE __m512 scales_of_18(const char *group, int64_t num_bytes) {
#define SCALES_OF_18(i) i / 8 % 4 * 18 + i % 2
    return low_halves(_mm512_permutexvar_epi8(BYTES(SCALES_OF_18), load(group, num_bytes, 0)));
}

// `table` is the sixteen levels plus 128, four times over, so that the bits above a nibble do not matter.
INLINE __m512 add_iq4_nl(__m512 sums, const char *group, int64_t num_bytes, const struct input *input,
                         const void *table) {
    __m512i codes = codes_of_18(group, num_bytes), levels = _mm512_loadu_si512(table);
    __m512i low = _mm512_permutexvar_epi8(codes, levels);
    __m512i high = _mm512_permutexvar_epi8(_mm512_srli_epi16(codes, 4), levels);
    return add_scaled(sums, multiply_two(input->starts, low, high, input), scales_of_18(group, num_bytes), input);
}

INLINE __m512 add_q2_0(__m512 sums, const char *group, int64_t num_bytes, const struct input *input, const void *none) {
    __m512i codes = codes_of_18(group, num_bytes), products = input->starts;
    for (int i = 0; i < 4; i++, codes = _mm512_srli_epi16(codes, 2))
        products = _mm512_dpbusd_epi32(products, codes & _mm512_set1_epi8(3), input->values[i]);
    return add_scaled(sums, products, scales_of_18(group, num_bytes), input);
}

// The codes of the two 34-byte blocks at `at`, plus 128.
INLINE __m512i codes_of_34(const char *group, int64_t num_bytes, int at) {
    __m512i codes = _mm512_mask_blend_epi64(0xF0, load(group, num_bytes, at + 2), load(group, num_bytes, at + 4));
    return codes ^ _mm512_set1_epi8(-128);
}

INLINE __m512 add_q8_0(__m512 sums, const char *group, int64_t num_bytes, const struct input *input, const void *none) {
#define SCALES_OF_34(i) i / 8 % 2 * 32 + i / 4 % 2 * 17
    __m512i front = codes_of_34(group, num_bytes, 0), back = codes_of_34(group, num_bytes, 68);
    __m512i low = _mm512_shuffle_i64x2(front, back, 0x88), high = _mm512_shuffle_i64x2(front, back, 0xDD);
    __m512i scales =
        _mm512_permutex2var_epi16(load(group, num_bytes, 0), WORDS(SCALES_OF_34), load(group, num_bytes, 68));
    return add_scaled(sums, multiply_two(input->starts, low, high, input), low_halves(scales), input);
}

DEFINE_DOT(q5_1, 96, 128, 1)
DEFINE_DOT(iq4_nl, 72, 128, 1)
DEFINE_DOT(q2_0, 72, 256, 1)
DEFINE_DOT(q8_0, 136, 128, 1)
#endif
