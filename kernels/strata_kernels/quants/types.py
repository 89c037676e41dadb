"""ggml's tensor types that Strata reads. Imports nothing heavy, so that header checks stay quick."""

from dataclasses import dataclass


@dataclass(frozen=True)
class QuantType:
    name: str
    id: int  # in GGUF files and in libggml
    block_weights: int
    block_bytes: int

    @property
    def is_float(self) -> bool:
        return self.block_weights == 1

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
    QuantType("MXFP4", 39, 32, 17),
)
BY_ID = {qtype.id: qtype for qtype in ALL}
BY_NAME = {qtype.name: qtype for qtype in ALL}
