// AVX2 dot products of Q4_K and Q5_K. quants/k_blocks.py has the layouts.
#if defined(__x86_64__)
#include "avx2.h"

// From the 16 bytes that start a block: unit u's scale in lane 2u, and what it adds to each weight in the next.
INLINE __m256 scales_and_minimums(const char *block, int group) {
    __m256i head = _mm256_broadcastsi128_si256(load_16(block)), codes;
    if (group == 0) {
        __m256i places = _mm256_setr_epi32(0x80808004, 0x80808008, 0x80808005, 0x80808009,
                                           0x80808006, 0x8080800A, 0x80808007, 0x8080800B);
        codes = _mm256_shuffle_epi8(head, places) & _mm256_set1_epi32(63);
    } else {  // the low bits are a nibble, and the others lie above those of the first group
        __m256i places = _mm256_setr_epi32(0x8080040C, 0x8080080C, 0x8080050D, 0x8080090D,
                                           0x8080060E, 0x80800A0E, 0x8080070F, 0x80800B0F);
        __m256i bytes = _mm256_shuffle_epi8(head, places);
        codes = (_mm256_srlv_epi32(bytes, _mm256_set1_epi64x(4LL << 32)) & _mm256_set1_epi32(15)) |
                (_mm256_srli_epi32(bytes, 10) & _mm256_set1_epi32(48));
    }
    __m128i factors = _mm_broadcastd_epi32(_mm_loadu_si32(block)) ^ _mm_set1_epi32(0x80000000);
    return _mm256_cvtepi32_ps(codes) * _mm256_cvtph_ps(factors);
}

// Each 32 bytes hold a unit in their low nibbles, and the next in their high ones.
INLINE void set_nibbles(struct weights *weights, const char *bytes) {
    UNROLLED for (int k = 0; k < 4; k += 2) {
        __m256i low = load_two(bytes + 8 * k, bytes + 32 + 8 * k), high = _mm256_srli_epi16(low, 4);
        weights->codes[k] = _mm256_unpacklo_epi64(low, high) & _mm256_set1_epi8(15);
        weights->codes[k + 1] = _mm256_unpackhi_epi64(low, high) & _mm256_set1_epi8(15);
    }
}

INLINE void add_q4_k(struct products *products, const char *block, const void *none) {
    UNROLLED for (int group = 0; group < 2; group++) {
        struct weights weights = {.largest_code = 15, .offset = MINIMUM, .scales = scales_and_minimums(block, group)};
        set_nibbles(&weights, block + 16 + 64 * group);
        add_group(products, &weights);
    }
}

INLINE void add_q5_k(struct products *products, const char *block, const void *none) {
    UNROLLED for (int group = 0; group < 2; group++) {
        struct weights weights = {.largest_code = 31, .offset = MINIMUM, .scales = scales_and_minimums(block, group)};
        set_nibbles(&weights, block + 48 + 64 * group);
        UNROLLED for (int k = 0; k < 4; k++) {  // bit u of a column's byte is unit u's
            __m256i bits = broadcast_qword(block + 16 + 8 * k);
            bits = group ? _mm256_srlv_epi64(bits, _mm256_setr_epi64x(0, 1, 2, 3))
                         : _mm256_sllv_epi64(bits, _mm256_setr_epi64x(4, 3, 2, 1));
            weights.codes[k] |= bits & _mm256_set1_epi8(16);
        }
        add_group(products, &weights);
    }
}

DEFINE_DOT(q4_k, 144, 256, NULL)
DEFINE_DOT(q5_k, 176, 256, NULL)
#endif
