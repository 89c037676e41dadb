"""Tiny random models of each architecture, as safetensors and as GGUF, with transformers' answers.

`python -m tests.support.tiny_models` builds them. Once built, they need no model code, so the functions that
build them do their own imports.
"""

import hashlib
import json
import math
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from tests.support import llama_cpp, tiny_drafts

PRE_TOKENIZERS = {
    "qwen4exp": "qwen35",
    "qwen35moe": "qwen35",
    "qwen3moe": "qwen2",
    "granitemoe": "refact",
    "glm4moe": "glm4",
}
ARCHITECTURES = tuple(PRE_TOKENIZERS)
PROMPT_LENGTHS, NUM_STEPS, NUM_LOGPROBS = (12, 40, 70), 8, 5
VOCAB, HIDDEN, NUM_EXPERTS = 384, 128, 16
NUM_PLAIN_TOKENS = 376  # then <|endoftext|>, <|im_start|>, <|im_end|>, <think>, </think> and three unused ids
END_OF_TEXT = NUM_PLAIN_TOKENS

_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = """The quick brown fox jumps over the lazy dog. A router sends every token to two of sixteen experts, and the
cache keeps those that the request is likely to need again. When an expert is missing, it crosses the link while the
others are computed. The user asks a question, the assistant thinks about it, and then writes an answer."""


@dataclass(frozen=True)
class TinyModel:
    """A reference lists {"prompt": ids, "tokens": ids, "logprobs": per step, [id, logprob] pairs, best first}."""

    folder: Path  # BF16 safetensors
    gguf: Path  # the same values
    reference: list[dict]
    quantized: Path  # Q8_0
    quantized_reference: list[dict]


def tiny_model(architecture: str) -> TinyModel:
    root = _cache() / architecture
    plain, quantized = json.loads((root / "references.json").read_text())
    return TinyModel(root / "hf", root / "bf16.gguf", plain, root / "q8_0.gguf", quantized)


def tiny_drafted(architecture: str) -> TinyModel:
    """The same model with an MTP block. `gguf` is that block alone. Each reference ends with a case that is longer."""
    root = _cache() / architecture / "drafted"
    plain, quantized = json.loads((root / "references.json").read_text())
    return TinyModel(root / "hf", root / "draft" / "mtp-bf16.gguf", plain, root / "q8_0.gguf", quantized)


def converter_job(architecture, folder, output, *options, has_draft=False):
    no_mtp = ["--no-mtp"] if architecture in ("qwen4exp", "qwen35moe", "glm4moe") and not has_draft else []
    return PRE_TOKENIZERS[architecture], [folder, "--outfile", output, *no_mtp, *options]


def as_q8_0(name, values):
    """What a parameter's values are once the converter has quantized it, or left it alone."""
    import gguf
    import torch

    if values.ndim < 2 or name.endswith(("gate.weight", "router.weight", "router.layer.weight", "conv1d.weight")):
        return values
    kind = gguf.GGMLQuantizationType.Q8_0
    return torch.from_numpy(gguf.dequantize(gguf.quantize(values.float().numpy(), kind), kind))


def _cache():
    code = b"".join(Path(file).read_bytes() for file in (__file__, llama_cpp.__file__, tiny_drafts.__file__))
    cache = llama_cpp.TOOLS / "tiny" / hashlib.sha256(code).hexdigest()[:12]
    llama_cpp.TOOLS.mkdir(exist_ok=True)
    with FileLock(llama_cpp.TOOLS / "tiny.lock"):
        if not cache.is_dir():
            shutil.rmtree(cache.parent, ignore_errors=True)  # older versions and unfinished builds
            _build(cache.with_name("draft"))
            cache.with_name("draft").rename(cache)
    return cache


def _build(cache):
    import torch

    jobs = []
    for architecture in ARCHITECTURES:
        root, model = cache / architecture, _model(architecture)
        _with_router_biases(model.bfloat16()).save_pretrained(root / "hf")
        _tokenizer(architecture).save_pretrained(root / "hf")
        model = type(model).from_pretrained(root / "hf", dtype=torch.float32)  # with RoPE's table in full precision
        lengths = [tiny_drafts.BEFORE_BLOCK_END[architecture]] if architecture in tiny_drafts.BEFORE_BLOCK_END else []
        references, longer = [_reference(model)], [_reference(model, lengths, 12)]
        for name, parameter in model.named_parameters():
            parameter.data = as_q8_0(name, parameter.data)
        references.append(_reference(model))
        longer.append(_reference(model, lengths, 12))
        (root / "references.json").write_text(json.dumps(references))
        for kind in ("bf16", "q8_0"):
            jobs.append(converter_job(architecture, root / "hf", root / f"{kind}.gguf", "--outtype", kind))
        if lengths:
            jobs += _add_draft(
                architecture, root, [cases + more for cases, more in zip(references, longer, strict=True)]
            )
    llama_cpp.convert(jobs)


def _add_draft(architecture, root, references):
    drafted = root / "drafted"
    shutil.copytree(root / "hf", drafted / "hf")
    (drafted / "draft").mkdir()
    (drafted / "references.json").write_text(json.dumps(references))
    tiny_drafts.add_block(drafted / "hf", [case for cases in references for case in cases])
    outputs = {"q8_0.gguf": ["--outtype", "q8_0"], "draft/mtp-bf16.gguf": ["--outtype", "bf16", "--mtp"]}
    return [
        converter_job(architecture, drafted / "hf", drafted / name, *options, has_draft=True)
        for name, options in outputs.items()
    ]


def _tokenizer(architecture):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import TokenizersBackend

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=NUM_PLAIN_TOKENS, initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator([_CORPUS], trainer)
    bpe.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    bpe.add_tokens(["<think>", "</think>"])
    if architecture == "glm4moe":  # its converter looks for these
        bpe.add_special_tokens(["[gMASK]", "<|user|>", "<|observation|>"])
    assert bpe.token_to_id("<|endoftext|>") == END_OF_TEXT
    return TokenizersBackend(tokenizer_object=bpe, eos_token="<|im_end|>", chat_template=_CHAT_TEMPLATE)


def _config(architecture):
    """Sizes that vLLM's CUDA kernels accept, and no value that a reader could get right by using a default."""
    import transformers

    rope = dict(rope_type="default", rope_theta=5000.0)
    common = dict(
        vocab_size=VOCAB, hidden_size=HIDDEN, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2,
        num_experts_per_tok=2, max_position_embeddings=4096, rms_norm_eps=1e-5, rope_parameters=rope,
        bos_token_id=END_OF_TEXT, eos_token_id=END_OF_TEXT + 2,
    )  # fmt: skip
    if architecture == "granitemoe":
        return transformers.GraniteMoeConfig(**common | dict(
            num_attention_heads=2, num_key_value_heads=1, num_local_experts=NUM_EXPERTS, intermediate_size=64,
            tie_word_embeddings=True, attention_multiplier=0.1875, embedding_multiplier=4.0, residual_multiplier=0.75,
            logits_scaling=1.5,
        ))  # fmt: skip
    if architecture == "glm4moe":
        rope["partial_rotary_factor"] = 0.25
        return transformers.Glm4MoeConfig(**common | dict(
            head_dim=64, attention_bias=True, first_k_dense_replace=1, intermediate_size=192, n_shared_experts=2,
            n_routed_experts=NUM_EXPERTS, moe_intermediate_size=64, routed_scaling_factor=1.5, norm_topk_prob=True,
            partial_rotary_factor=0.25, bos_token_id=END_OF_TEXT + 5,
        ))  # fmt: skip
    qwen = common | dict(head_dim=64, num_experts=NUM_EXPERTS, moe_intermediate_size=64)
    if architecture == "qwen3moe":
        return transformers.Qwen3MoeConfig(**qwen, intermediate_size=192, norm_topk_prob=True)
    rope |= dict(partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True)
    hybrid = qwen | dict(
        layer_types=["linear_attention"] * 3 + ["full_attention"], shared_expert_intermediate_size=96,
        linear_num_key_heads=2, linear_num_value_heads=6, linear_key_head_dim=64, linear_value_head_dim=64,
        mamba_ssm_dtype="float32",
    )  # fmt: skip
    if architecture == "qwen35moe":
        return transformers.Qwen3_5MoeTextConfig(**hybrid)
    # The real head sizes select the fused QSA kernels. CUDA's top-k needs 512 blocks, so short prompts attend to all.
    rope["mrope_section"] = [11, 11, 10]
    return transformers.Qwen4ExpTextConfig(**hybrid | dict(
        head_dim=256, indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=128, indexer_budget=2048,
        indexer_compress_ratio=4, hc_lowrank=64, output_gate_type="sigmoid", eos_token_id=END_OF_TEXT,
        ple_layer_ids=[2], heads_per_ngram=2, ngram_vocab_size_base=251, split_ngram_parts=2,
    ))  # fmt: skip


def _model(architecture):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(_config(architecture))
    for name, parameter in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(f"{architecture} {name}".encode()))
        parameter.data = _values(name, parameter.data, model.config, generator)
    return model


def _with_router_biases(model):
    """They bar four experts, and choose the two that stand in. 16 bits would lose the choice in the offset."""
    import torch

    generator, biases = torch.Generator().manual_seed(0), 64 + torch.tensor([-2] * 4 + [0.12, 0.06] + [0] * 10)
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias = biases[torch.randperm(NUM_EXPERTS, generator=generator)]
    return model


def _values(name, initial, config, generator):
    """Every branch adds about as much as the embedding holds, so an error in any of them shows.

    Rounding must not change a route. So each token's embedding lights two of the first 16 dimensions, the branches
    hardly write there, and each layer's router reads them in an order of its own.
    """
    import torch

    shape, is_tied = initial.shape, config.tie_word_embeddings

    def uniform(low, high):
        return torch.empty(shape).uniform_(low, high, generator=generator)

    def normal(deviation):
        # Runs of 32 weights come from a small pool, so that the files compress to about a tenth.
        pool = torch.randn(64, 32, generator=generator)
        return deviation * pool[torch.randint(64, (shape.numel() // 32,), generator=generator)].view(shape)

    if name.endswith("A_log"):
        return uniform(-4, -2)  # a long memory, so that errors in the state last
    if name.endswith("dt_bias"):
        return uniform(-1, 1)
    if name == "model.norm.weight" and is_tied:
        values = uniform(0.5, 1.5) * uniform(-1, 1).sign()  # or the tied head would only echo its input
        values[:NUM_EXPERTS] /= 8
        return values
    if name.endswith("q_norm.weight"):
        return initial + uniform(0, 1.5)  # sharp attention, so that positions matter
    if len(shape) == 1:
        return initial + uniform(-0.4, 0.4)  # norms start at 0 or at 1, as their formulas require
    if name.endswith("conv1d.weight"):
        return uniform(-0.8, 0.8)
    if name.endswith("embed_tokens.weight"):
        lit = torch.rand(VOCAB, NUM_EXPERTS, generator=generator).topk(2).indices
        values = normal(1)
        values[:, :NUM_EXPERTS] = 0
        return values.scatter(1, lit, 4.0) / getattr(config, "embedding_multiplier", 1)
    if name.endswith("ngram_embedding.weight"):
        return normal(1)
    if name.endswith(("mlp.gate.weight", "router.weight")):
        return torch.eye(*shape)[torch.randperm(NUM_EXPERTS, generator=generator)] + normal(0.002)
    if name.endswith("lm_head.weight"):
        return normal((4 if hasattr(config, "hc_count") else 2) / math.sqrt(HIDDEN))  # the last mixer halves
    values = normal(1 / math.sqrt(shape[-1]))
    if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj", "value_proj.weight")):
        values[..., :NUM_EXPERTS, :] /= 32
    if hasattr(config, "hc_count") and name.endswith(
        ("up_proj", "up_proj.weight", "gate_proj.weight", "o_proj.weight")
    ):
        values *= 2  # the mixers halve what a branch reads
    if name.endswith(("input_mix_weight_down.weight", "block_inject_weight.weight")):
        values *= config.hc_count  # the model divides by it
    return values


def _reference(model, lengths=PROMPT_LENGTHS, num_steps=NUM_STEPS):
    """Of some random prompts of each length, the one whose greedy choices are clearest and do not repeat."""
    import torch

    generator, cases = torch.Generator().manual_seed(0), []
    for length in lengths:
        prompts = torch.randint(NUM_PLAIN_TOKENS, (64, length), generator=generator)
        prompts[:, -5] = END_OF_TEXT  # the n-gram hash starts afresh here
        tokens, cache, steps = prompts, None, []
        with torch.no_grad():
            for _ in range(num_steps):
                output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
                steps.append(output.logits[:, -1].log_softmax(-1).topk(NUM_LOGPROBS))
                tokens, cache = steps[-1].indices[:, :1], output.past_key_values
        logprobs, ids = (torch.stack(column, dim=1) for column in zip(*steps, strict=True))
        margins = (logprobs[..., 0] - logprobs[..., 1]) * (ids[..., 0] < NUM_PLAIN_TOKENS)
        repeats = (ids[:, 1:, 0] == ids[:, :-1, 0]).any(1)
        best = (margins.amin(1) * ~repeats).argmax()
        pairs = [
            list(zip(*step, strict=True)) for step in zip(ids[best].tolist(), logprobs[best].tolist(), strict=True)
        ]
        cases.append({"prompt": prompts[best].tolist(), "tokens": ids[best, :, 0].tolist(), "logprobs": pairs})
    return cases


if __name__ == "__main__":
    print(_cache())
