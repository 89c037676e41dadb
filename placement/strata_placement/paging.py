"""Sparse attention's KV in RAM, with its index and the cells in use on the card."""

from dataclasses import dataclass

from strata_placement.model import Model

AUTO_RESIDENT_TOKENS = 16384  # more cells would save fewer fetches than the experts whose slots they take
LONGEST_UNPAGED = 32768  # a context that `auto` never pages
SPARE_BLOCKS = 4  # in RAM beyond the context's, for the copies that mark where its turns end


@dataclass(frozen=True)
class KvPaging:
    resident_tokens: int  # the most of each layer's that are on the card
    ram_tokens: int  # that all requests share


class KvSizes:
    """The draft's layer is counted, whether or not the plan uses it."""

    def __init__(self, model: Model, value_bytes: int) -> None:
        self.cell_bytes = max(layer.kv_values for layer in model.layers) * value_bytes  # of one token in one layer
        self.token_bytes = sum(layer.kv_values for layer in model.layers_with_draft) * value_bytes
        block_tokens = max(layer.state_bytes for layer in model.layers) // self.cell_bytes  # as vLLM sizes a block
        self.spare_tokens = (SPARE_BLOCKS + 1) * block_tokens

    def ram_bytes(self, num_tokens: int) -> int:
        return (num_tokens + self.spare_tokens) * self.token_bytes

    def tokens_within(self, ram_bytes: int) -> int:
        return max(0, ram_bytes // self.token_bytes - self.spare_tokens)
