// The AVX-512 dot product of Q4_K. quants/k_blocks.py has the layout.
#if defined(__x86_64__)
#include "avx512.h"

// From the 16 bytes that start a block: sub-block j's scale in lane 2j, and its minimum in the next.
INLINE __m512 scales_and_minimums(const char *block) {
#define LOW_AND_TOP_BYTES(i) \
    i < 8 ? 0x80808000 | (4 + i / 2 + i % 2 * 4) : 0x80800000 | (8 + i / 2) | (i / 2 + i % 2 * 4) << 8
#define LOW_SHIFT(i) i < 8 ? 0 : i % 2 * 4
#define LOW_BITS(i) i < 8 ? 63 : 15
    __m512i head = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)block));
    __m512i bytes = _mm512_shuffle_epi8(head, DWORDS(LOW_AND_TOP_BYTES));
    __m512i low = _mm512_srlv_epi32(bytes, DWORDS(LOW_SHIFT)), top = _mm512_srli_epi32(bytes, 10);
    __m512i codes = _mm512_ternarylogic_epi32(DWORDS(LOW_BITS), low, top, B_IF_A_ELSE_C);
    __m512 factors = _mm512_cvtph_ps(_mm256_broadcastd_epi32(_mm_loadu_si32(block)));
    return _mm512_mul_ps(_mm512_cvtepi32_ps(codes), factors);
}

INLINE __m512 add_q4_k(__m512 sums, const char *block, int64_t num_bytes, const struct input *input, const void *none) {
#define OCTET(j) j / 2 * 4 + i
#define NIBBLES(j) 0x0F0F0F0F0F0F0F0FULL << j % 2 * 4
    __m512i first = _mm512_loadu_si512(block + 16), second = _mm512_loadu_si512(block + 80);
    __m512i products = _mm512_setzero_si512();
    for (int i = 0; i < 4; i++) {
        __m512i codes = _mm512_permutex2var_epi64(first, QWORDS(OCTET), second) & QWORDS(NIBBLES);
        products = _mm512_dpbusd_epi32(products, codes, input->values[i]);
    }
    return add_with_minimums(sums, products, scales_and_minimums(block), input);
}

DEFINE_DOT(q4_k, 144, 256, 1)
#endif
