"""The types that kernels take: ggml's, and a few more. Imports nothing heavy, so that header checks stay quick."""

from dataclasses import dataclass


@dataclass(frozen=True)
class QuantType:
    name: str
    id: int  # in GGUF files and in libggml; negative for a type that is only ever in memory
    block_weights: int
    block_bytes: int

    @property
    def is_float(self) -> bool:
        return self.block_weights == 1

    @property
    def is_fp8(self) -> bool:
        return self in (*FP8, F8_E4M3)

    def num_bytes(self, num_weights: int) -> int:
        return num_weights // self.block_weights * self.block_bytes


ALL = (
    F32 := QuantType("F32", 0, 1, 4),
    F16 := QuantType("F16", 1, 1, 2),
    BF16 := QuantType("BF16", 30, 1, 2),
    QuantType("Q2_0", 42, 64, 18),
    QuantType("Q4_0", 2, 32, 18),
    QuantType("Q4_1", 3, 32, 20),
    QuantType("Q5_0", 6, 32, 22),
    QuantType("Q5_1", 7, 32, 24),
    QuantType("Q8_0", 8, 32, 34),
    QuantType("Q2_K", 10, 256, 84),
    QuantType("Q3_K", 11, 256, 110),
    QuantType("Q4_K", 12, 256, 144),
    QuantType("Q5_K", 13, 256, 176),
    QuantType("Q6_K", 14, 256, 210),
    QuantType("IQ1_S", 19, 256, 50),
    QuantType("IQ1_M", 29, 256, 56),
    QuantType("IQ2_XXS", 16, 256, 66),
    QuantType("IQ2_XS", 17, 256, 74),
    QuantType("IQ2_S", 22, 256, 82),
    QuantType("IQ3_XXS", 18, 256, 98),
    QuantType("IQ3_S", 21, 256, 110),
    QuantType("IQ4_NL", 20, 32, 18),
    QuantType("IQ4_XS", 23, 256, 136),
    MXFP4 := QuantType("MXFP4", 39, 32, 17),
    NVFP4 := QuantType("NVFP4", 40, 64, 36),
)
# Each block ends with a float32 that multiplies it. Files hold those apart, one for a tile or for a whole matrix.
IN_MEMORY = (
    SCALED_NVFP4 := QuantType("SCALED_NVFP4", -1, 64, 40),
    *(FP8 := (QuantType("FP8_128", -2, 128, 132), QuantType("FP8_32", -3, 32, 36))),
)
F8_E4M3 = QuantType("F8_E4M3", 43, 32, 32)  # bare codes, only of the n-gram table; taken in runs, as kernels work
FACTOR_BYTES = 128  # an expert's matrix keeps its one factor after its last row instead, in a line of the card's cache
BY_ID = {qtype.id: qtype for qtype in ALL}
BY_NAME = {qtype.name: qtype for qtype in (*ALL, *IN_MEMORY)}


def ending_bytes(num_rows: int, has_factor: bool, has_biases: bool) -> int:
    """What follows an expert's matrix: its factor, and then a float32 bias for each row, in whole lines too."""
    return FACTOR_BYTES * (has_factor + has_biases * -(-4 * num_rows // FACTOR_BYTES))
