"""A tiny random model of any class that transformers has, and how far a server's logprobs are from that model's."""

import zlib

import torch

from tests.support import tiny_models

# Whichever of these fields a config has. Heads have sizes that vLLM's CUDA kernels take.
SMALL = dict(
    vocab_size=tiny_models.VOCAB, hidden_size=128, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2,
    head_dim=64, intermediate_size=192, moe_intermediate_size=64, shared_expert_intermediate_size=96,
    num_experts=16, num_local_experts=16, n_routed_experts=16, moe_num_experts=16, num_experts_per_tok=2,
    first_k_dense_replace=1, num_dense_layers=1, n_group=4, topk_group=2, routed_scaling_factor=1.5,
    max_position_embeddings=4096, num_nextn_predict_layers=0, pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip


def small_config(model_type, **fields):
    from transformers import CONFIG_MAPPING

    kind = CONFIG_MAPPING[model_type]
    return kind(**{key: value for key, value in SMALL.items() if key in kind.__dataclass_fields__} | fields)


def write_random(model, folder, factors=()):
    """As BF16 safetensors, with a tokenizer. `factors` are pairs of a name's end and a factor for its values."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(_values(name, tensor, torch.Generator().manual_seed(zlib.crc32(name.encode()))))
            tensor.mul_(next((factor for end, factor in factors if name.endswith(end)), 1))
    model.bfloat16().save_pretrained(folder)
    tiny_models._tokenizer("").save_pretrained(folder)


def _values(name, initial, generator):
    def uniform(low, high):
        return torch.empty(initial.shape).uniform_(low, high, generator=generator)

    if name.endswith("A_log"):
        return uniform(-4, -2)  # a long memory, so that errors in the state last
    if name.endswith("sinks"):
        return uniform(0, 4)
    if name.endswith(("correction_bias", "expert_bias")):
        return uniform(-0.2, 0.2)
    if name.endswith("bias"):
        return uniform(-0.5, 0.5)
    if initial.ndim < 2:
        return initial + uniform(-0.4, 0.4)  # norms start at 0 or at 1, as their formulas require
    if "conv" in name and initial.ndim > 2:
        return uniform(-0.8, 0.8)
    return torch.randn(initial.shape, generator=generator) / initial.shape[-1] ** 0.5


def prompt_of(length):
    return torch.randint(3, 300, (length,), generator=torch.Generator().manual_seed(length)).tolist()


def differences(model, tokens, logprobs):
    """For each of the last tokens, the largest among the `logprobs` that a server gave for its place."""
    with torch.no_grad():
        rows = model(torch.tensor([tokens[:-1]]), use_cache=False).logits[0, -len(logprobs) :].log_softmax(-1)
    places = zip(rows.tolist(), logprobs, strict=True)
    return torch.tensor([max(abs(row[token] - value) for token, value in ours.items()) for row, ours in places])
