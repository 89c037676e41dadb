"""What a model's prompts and conversations need, before anything can be measured."""

from strata_placement.ledger import PromptCost
from strata_placement.model import Model
from strata_placement.sizes import MIB

CONTEXT_BYTES = 192 * MIB  # attention's scratch, which grows with the context


def prompt_cost(model: Model, prefetch_bytes: int) -> PromptCost:
    """`prefetch_bytes` holds a layer's experts. Activations are 16-bit, and about a dozen copies are alive at once."""
    copies = 8 * model.num_streams + model.top_k + 12
    windows = sum(layer.window_values for layer in model.layers)
    return PromptCost(prefetch_bytes + CONTEXT_BYTES, 2 * (model.hidden_size * copies + windows))


def kv_value_bytes(kv_cache_dtype: str, model_value_bytes: int = 2) -> int:
    """`kv_cache_dtype` is as vLLM's flag takes it."""
    return 1 if kv_cache_dtype.startswith("fp8") else model_value_bytes


def kv_capacity(model: Model, num_tokens: int, num_requests: int, num_drafts: int, value_bytes: int) -> int:
    """Enough for requests that share `num_tokens`, with vLLM's block rounding and its saved recurrent states."""
    state = num_requests * sum(layer.state_bytes for layer in model.layers)
    kv = num_tokens * sum(layer.token_bytes(value_bytes) + layer.window_values * value_bytes for layer in model.layers)
    drafting = num_tokens * max(layer.token_bytes(value_bytes) for layer in model.layers) if num_drafts else 0
    return kv * 9 // 8 + 6 * state + 32 * MIB + drafting + 3 * num_drafts * state // 2
