"""Gated DeltaNet in plain torch, a token at a time."""

from typing import Any

import torch
from torch.nn import functional


def run_layer(
    layer: Any, metadata: Any, conv_states: torch.Tensor, inputs: tuple[torch.Tensor, ...], out: torch.Tensor
) -> None:
    """Advance each request's state over its tokens. `inputs` are the mixed q, k and v, then b and a."""
    states, history = layer.kv_cache[1], layer.conv1d.weight.shape[-1] - 1
    has_both = metadata.num_spec_decodes and metadata.num_prefills + metadata.num_decodes
    in_order = torch.arange(metadata.num_actual_tokens)

    for request in range(metadata.num_prefills + metadata.num_decodes):
        first, end = metadata.non_spec_query_start_loc[request : request + 2].tolist()
        if first == end:
            continue
        tokens = (metadata.non_spec_token_indx if has_both else in_order)[first:end]
        slot = int(metadata.non_spec_state_indices_tensor[request])
        if metadata.has_initial_state is not None and not metadata.has_initial_state[request]:
            conv_states[slot], states[slot] = 0, 0
        window = torch.cat([conv_states[slot, :, :history], inputs[0][tokens].T], dim=1)
        slot_after = [slot] * len(tokens)
        if metadata.checkpoint and (offset := metadata.checkpoint.offsets[request]):  # for the prefix cache
            slot_after[offset - 1] = kept = int(metadata.checkpoint.state_indices[request])
            conv_states[kept, :, :history] = window[:, offset : offset + history]
        out[tokens] = _advance(layer, window, inputs, tokens, states, slot, slot_after)
        conv_states[slot, :, :history] = window[:, -history:]

    # A draft may be rejected, so the state after each token is kept, and the last accepted one is resumed from.
    for request in range(metadata.num_spec_decodes):
        first, end = metadata.spec_query_start_loc[request : request + 2].tolist()
        tokens = (metadata.spec_token_indx if has_both else in_order)[first:end]
        slots, last = (
            metadata.spec_state_indices_tensor[request].tolist(),
            int(metadata.num_accepted_tokens[request]) - 1,
        )
        window = torch.cat([conv_states[slots[0], :, last : last + history], inputs[0][tokens].T], dim=1)
        out[tokens] = _advance(layer, window, inputs, tokens, states, slots[last], slots)
        conv_states[slots[0], :, : window.shape[1] - 1] = window[:, 1:]


def _advance(
    layer: Any,
    window: torch.Tensor,
    inputs: tuple[torch.Tensor, ...],
    tokens: torch.Tensor,
    states: torch.Tensor,
    resumed_slot: int,
    slot_after: list[int],
) -> torch.Tensor:
    """`window` is the convolution's input, [channels, history and tokens]. A state is [heads, value, key]."""
    mixed = functional.silu(functional.conv1d(window.float(), layer.conv1d.weight.float(), groups=len(window)).T)
    queries, keys, values = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    queries, keys = _per_value_head(layer, queries) * layer.head_k_dim**-0.5, _per_value_head(layer, keys)
    values = values.unflatten(1, (layer.num_v_heads, -1))
    strengths = inputs[1][tokens].float().sigmoid()
    decays = (-layer.A_log.float().exp() * functional.softplus(inputs[2][tokens].float() + layer.dt_bias)).exp()

    state, outputs = states[resumed_slot].float(), []
    for t in range(len(tokens)):
        state = state * decays[t, :, None, None]
        correction = (values[t] - torch.einsum("hvk,hk->hv", state, keys[t])) * strengths[t, :, None]
        state = state + torch.einsum("hv,hk->hvk", correction, keys[t])
        outputs.append(torch.einsum("hvk,hk->hv", state, queries[t]))
        states[slot_after[t]] = state
    return torch.stack(outputs).to(inputs[0].dtype)


def _per_value_head(layer: Any, x: torch.Tensor) -> torch.Tensor:
    heads = x.unflatten(1, (layer.num_k_heads, -1))
    unit = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return unit.repeat_interleave(layer.num_v_heads // layer.num_k_heads, dim=1)
