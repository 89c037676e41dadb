"""What a model's prompts and conversations need, before anything can be measured."""

from strata_placement.cost import calibration
from strata_placement.ledger import DECODE_TOKENS, PROMPT_GRAPH_SIZES, STANDING_ROUNDS, PromptCost
from strata_placement.model import Model
from strata_placement.sizes import MIB

CONTEXT_BYTES = 192 * MIB  # attention's scratch, which grows with the context
# Of a card's room for experts, the most that longer prompts' graphs may take. A fast link also makes misses cheaper.
STANDING_SHARE, STANDING_SHARE_IF_FAST, FAST_LINK_GBPS = 0.025, 0.04, 40
STANDING_SCRATCH_BYTES = 96 * MIB  # fitted: dense weights that are expanded inside a graph, and gaps in its memory


def prompt_cost(model: Model, prefetch_bytes: int) -> PromptCost:
    """`prefetch_bytes` is for streamed experts. Activations are 16-bit, and about a dozen copies are alive at once."""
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


def longest_short_prompt(num_experts: int, top_k: int) -> int:
    """In tokens. A longer one has its absent experts streamed before it has routed."""
    return (calibration.LONG_PAIRS_PER_EXPERT * num_experts - 1) // top_k


def standing_bytes(model: Model, num_tokens: int) -> int:
    """For prompts of up to so many tokens to borrow nothing: a buffer for misses, and activations twice over.

    One copy is the graphs', and the other is for what runs outside them.
    """
    if num_tokens <= DECODE_TOKENS:
        return 0
    buffer = 2 * model.largest_layer_expert_bytes // STANDING_ROUNDS
    return buffer + STANDING_SCRATCH_BYTES + 2 * num_tokens * prompt_cost(model, 0).per_token


def standing_tokens(model: Model, room: int, link_gbps: float) -> int:
    """The longest prompt whose graph is worth its slots. The faster the link, the more a prompt waits for Python."""
    most = room * (STANDING_SHARE_IF_FAST if link_gbps >= FAST_LINK_GBPS else STANDING_SHARE)
    short = (size for size in PROMPT_GRAPH_SIZES if size <= longest_short_prompt(model.num_experts, model.top_k))
    return max([DECODE_TOKENS, *(size for size in short if standing_bytes(model, size) <= most)])
