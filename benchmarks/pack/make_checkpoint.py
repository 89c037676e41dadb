"""Write a synthetic BF16 safetensors model with Qwen3-30B-A3B's layers, which stock vLLM can serve too.

Like a pack, it walks: token t gives t + 1. Its routing is uniform, which is the worst case for a cache.
"""

import argparse
import json
import random
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import Qwen3MoeConfig, TokenizersBackend

from benchmarks.pack.spec import PackSpec

HIDDEN, WIDTH, HEADS, KV_HEADS, HEAD_SIZE, TOP_K = 2048, 768, 32, 4, 128, 8
DEVIATION = 0.004  # so small that the layers leave the embedding in charge


class _Noise:
    """Slices of one draw: drawing billions of values would take longer than the benchmark."""

    def __init__(self) -> None:
        self._values = (DEVIATION * torch.randn(1 << 24, generator=torch.manual_seed(0))).bfloat16()
        self._places = random.Random(0)

    def matrix(self, rows: int, columns: int) -> torch.Tensor:
        start = self._places.randrange(len(self._values) - rows * columns)
        return self._values[start : start + rows * columns].view(rows, columns).clone()


def _layer(noise: _Noise, num_experts: int) -> dict[str, torch.Tensor]:
    queries, keys = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
    shapes = {"mlp.gate": (num_experts, HIDDEN), "self_attn.o_proj": (HIDDEN, queries)}
    shapes |= {f"self_attn.{name}_proj": (queries if name == "q" else keys, HIDDEN) for name in "qkv"}
    for expert in range(num_experts):
        shapes |= {f"mlp.experts.{expert}.{name}_proj": (WIDTH, HIDDEN) for name in ("gate", "up")}
        shapes[f"mlp.experts.{expert}.down_proj"] = HIDDEN, WIDTH
    norms = {"input_layernorm": HIDDEN, "post_attention_layernorm": HIDDEN}
    norms |= {"self_attn.q_norm": HEAD_SIZE, "self_attn.k_norm": HEAD_SIZE}
    ones = {name: torch.ones(size, dtype=torch.bfloat16) for name, size in norms.items()}
    return ones | {name: noise.matrix(*shape) for name, shape in shapes.items()}


def write_checkpoint(folder: Path, num_layers: int, num_experts: int, vocab: int) -> None:
    folder.mkdir()
    Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"], dtype="bfloat16", vocab_size=vocab, hidden_size=HIDDEN,
        num_hidden_layers=num_layers, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, head_dim=HEAD_SIZE,
        num_experts=num_experts, num_experts_per_tok=TOP_K, moe_intermediate_size=WIDTH, norm_topk_prob=True,
    ).save_pretrained(folder)  # fmt: skip
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(vocab)}, unk_token="w0"))
    TokenizersBackend(tokenizer_object=words, eos_token=f"w{vocab - 1}").save_pretrained(folder)
    noise, embedding = _Noise(), torch.randn(vocab, HIDDEN, generator=torch.manual_seed(1)).bfloat16()
    ends = {"model.embed_tokens": embedding, "model.norm": embedding.new_ones(HIDDEN)}
    files = _save(folder / "ends.safetensors", "", ends | {"lm_head": embedding.roll(1, 0) / 64})
    for layer in range(num_layers):
        files |= _save(folder / f"layer-{layer}.safetensors", f"model.layers.{layer}.", _layer(noise, num_experts))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _save(path: Path, prefix: str, weights: dict[str, torch.Tensor]) -> dict[str, str]:
    """Returns the file's part of the index."""
    named = {f"{prefix}{name}.weight": weight for name, weight in weights.items()}
    save_file(named, path)
    return dict.fromkeys(named, path.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new one")
    for name, default in (("layers", 8), ("experts", 128), ("vocab", PackSpec.vocab)):
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    if args.layers < 1 or not TOP_K <= args.experts <= 1024 or not 1024 <= args.vocab <= 262144:
        parser.error(f"--layers is at least 1, --experts from {TOP_K} to 1024, and --vocab from 1024 to 262144")
    try:
        write_checkpoint(args.folder, args.layers, args.experts, args.vocab)
    except OSError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
