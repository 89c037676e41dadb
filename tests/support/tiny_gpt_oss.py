"""A tiny random gpt-oss, with the same values in each form that it is published in."""

import hashlib
import json
import shutil
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from tests.support import llama_cpp, random_models

HIDDEN, WIDTH, NUM_EXPERTS, NUM_LAYERS, WINDOW = 96, 160, 8, 4, 16


def tiny_gpt_oss(form):
    """The folder `bf16` or `mxfp4`, or llama.cpp's `mxfp4.gguf` or `q8_0.gguf`."""
    code = b"".join(Path(file).read_bytes() for file in (__file__, random_models.__file__, llama_cpp.__file__))
    cache = llama_cpp.TOOLS / "tiny-gpt-oss" / hashlib.sha256(code).hexdigest()[:12]
    llama_cpp.TOOLS.mkdir(exist_ok=True)
    with FileLock(llama_cpp.TOOLS / "tiny-gpt-oss.lock"):
        if not cache.is_dir():
            shutil.rmtree(cache.parent, ignore_errors=True)
            _build(cache.with_name("unfinished"))
            cache.with_name("unfinished").rename(cache)
    return cache / form


def reference_model(form):
    """In transformers, with the values that the form holds."""
    from transformers import GptOssForCausalLM

    model = GptOssForCausalLM.from_pretrained(tiny_gpt_oss("bf16"), dtype=torch.float32, attn_implementation="eager")
    for name, parameter in model.named_parameters() if form == "q8_0.gguf" else ():
        if ".experts." not in name:
            parameter.data = random_models.tiny_models.as_q8_0(name, parameter.data)
    return model


def _build(root):
    from transformers import GptOssForCausalLM

    rope = dict(
        rope_type="yarn", rope_theta=5000.0, factor=4.0, original_max_position_embeddings=64, beta_fast=32.0,
        beta_slow=1.0, truncate=False,
    )  # fmt: skip
    config = random_models.small_config(
        "gpt_oss", hidden_size=HIDDEN, intermediate_size=WIDTH, num_local_experts=NUM_EXPERTS, sliding_window=WINDOW,
        rope_parameters=rope, max_position_embeddings=256,
    )  # fmt: skip
    random_models.write_random(GptOssForCausalLM(config), root / "bf16")
    floats = load_file(root / "bf16" / "model.safetensors")
    _settle(floats)
    _write_mxfp4(floats, root / "bf16", root / "mxfp4")
    save_file(floats, root / "bf16" / "model.safetensors", {"format": "pt"})
    kinds = {"mxfp4.gguf": "bf16", "q8_0.gguf": "q8_0"}  # of all but the experts
    jobs = [("gpt-4o", [root / "mxfp4", "--outfile", root / name, "--outtype", kind]) for name, kind in kinds.items()]
    llama_cpp.convert(jobs)


def _settle(floats):
    """Rounding must not change a route. So a token lights two of the first dimensions, which little else writes to."""
    generator, embedding = torch.Generator().manual_seed(0), floats["model.embed_tokens.weight"]
    embedding *= HIDDEN**0.5
    embedding[:, :NUM_EXPERTS] = 0
    embedding.scatter_(1, torch.rand(len(embedding), NUM_EXPERTS, generator=generator).topk(2).indices, 6.0)
    for name, tensor in floats.items():
        if name.endswith("router.weight"):
            tensor.copy_(torch.eye(*tensor.shape)[torch.randperm(NUM_EXPERTS, generator=generator)])
        elif name.endswith("o_proj.weight"):
            tensor[:NUM_EXPERTS] /= 32
        elif name.endswith(("o_proj.bias", "down_proj_bias")):
            tensor[..., :NUM_EXPERTS] /= 32


def _write_mxfp4(floats, source, folder):
    """Random codes, whose values replace the experts in `floats`. A tenth of the gates and ups pass the limit."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator, tensors = torch.Generator().manual_seed(1), dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        num_experts, columns, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (num_experts, rows, columns // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(2, blocks.shape[:3], generator=generator, dtype=torch.uint8)
        scales += 124 if "gate_up" in name else 118
        if "down" in name:
            scales[:, :NUM_EXPERTS] -= 5
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    # As published, shards are numbered from 0, and a matrix's tensors may lie in two.
    files = {
        name: f"model-0000{int(i > len(tensors) / 2)}-of-00001.safetensors" for i, name in enumerate(sorted(tensors))
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": rope,
        "quantization_config": {"quant_method": "mxfp4"},
    }
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    print(tiny_gpt_oss(""))
