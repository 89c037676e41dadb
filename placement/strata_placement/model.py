"""A model, as far as placement cares. Sizes are of its tensors as they are loaded."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Weights:
    """Bytes as loaded, and the weights in them: the first are moved and the second multiplied."""

    num_bytes: int = 0
    count: int = 0

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(self.num_bytes + other.num_bytes, self.count + other.count)


@dataclass(frozen=True)
class Layer:
    dense: Weights = Weights()
    experts: Weights = Weights()  # all of its routed experts, if it has any
    kv_values: int = 0  # for each token
    index_bytes: int = 0  # for each token, of sparse attention's index, whatever the KV's type
    state_bytes: int = 0  # one request's recurrent state, or its sliding window of KV
    window_values: int = 0  # for each token of a chunk, if it has such a window

    def token_bytes(self, kv_value_bytes: int) -> int:
        return self.kv_values * kv_value_bytes + self.index_bytes


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    identity: str  # names its saved plan, wherever its files are
    hidden_size: int
    num_experts: int  # in each layer that has any
    top_k: int
    context: int | None  # the longest, if the model states one
    layers: tuple[Layer, ...]
    head: Weights  # with the last norm
    embedding_bytes: int
    is_tied: bool = False  # the embedding is then the head, in VRAM; otherwise it stays in RAM
    num_streams: int = 1  # of the residual
    needs_bfloat16: bool = False  # vLLM runs other models in float16 where it must
    has_pooled_kv: bool = False  # Strata's own attention keeps it, in 16 bits and in whole blocks
    has_ngram_table: bool = False
    has_prompt_graphs: bool = False  # vLLM can cut its graphs at attention, as a prompt's must be
    attended_tokens: int | None = None  # that sparse attention picks for each token, if its KV can be paged
    draft: Layer | None = None  # the MTP block, which shares the head and the embedding
    num_draft_layers: int = 1  # a block with more experts than the model's layers is held as several
    picture_tokens: int = 0  # the most of one picture, if there is a tower
    picture_bytes: int = 0  # that the tower borrows for such a one, on the first stage

    @property
    def layers_with_draft(self) -> tuple[Layer, ...]:
        return (*self.layers, self.draft) if self.draft else self.layers

    @property
    def expert_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.experts.count]

    @property
    def expert_bytes(self) -> int:
        return sum(layer.experts.num_bytes for layer in self.layers_with_draft)

    @property
    def largest_layer_expert_bytes(self) -> int:
        return max(layer.experts.num_bytes for layer in self.layers)

    def ring_bytes(self, num_stages: int, has_draft: bool) -> int:
        """Under a budget, each stage has RAM for a layer to pass through. A draft's may be of a wider type."""
        largest = self.largest_layer_expert_bytes
        of_draft = self.draft.experts.num_bytes // self.num_draft_layers if self.draft and has_draft else 0
        return (num_stages - 1) * largest + max(largest, of_draft)

    @property
    def dense_bytes(self) -> int:
        """All else that a card holds."""
        return self.head.num_bytes + sum(layer.dense.num_bytes for layer in self.layers_with_draft)
