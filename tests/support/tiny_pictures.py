"""The tiny drafted models with a vision tower, as safetensors and as GGUF with an mmproj, and transformers' answers."""

import base64
import hashlib
import io
import json
import math
import shutil
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from strata_vllm.spec.pictures import Pictures
from tests.support import llama_cpp
from tests.support.tiny_models import HIDDEN, NUM_EXPERTS, NUM_PLAIN_TOKENS, converter_job, tiny_drafted

MARKS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
VISION = dict(
    depth=2, hidden_size=64, intermediate_size=96, num_heads=2, patch_size=8, num_position_embeddings=25,
    out_hidden_size=HIDDEN,
)  # fmt: skip
COLOURS = dict(image_mean=[0.4, 0.5, 0.6], image_std=[0.3, 0.25, 0.2])
MOST_TOKENS, NUM_STEPS = 256, 6
# Each question has texts, and pictures as (seed, width, height). The first two differ in nothing but their pixels.
QUESTIONS = {
    "one": ["What is", (5, 170, 110), "this?"],
    "another": ["What is", (2, 170, 110), "this?"],
    "two": [(3, 20, 30), "and the", (4, 410, 250), "dog"],  # scaled up, and down
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    f"{{% if part.type == 'image' %}}{''.join(MARKS)}{{% else %}}{{{{ part.text }}}}{{% endif %}}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class SeeingModel:
    folder: Path  # BF16 safetensors
    gguf: Path  # the same values, with the mmproj beside it
    mmproj: Path
    reference: dict  # by question, as a tiny model's
    tower_rows: Path  # what transformers' tower gives for the pictures of "two"


def seeing_model(architecture):
    drafted = tiny_drafted(architecture).folder
    key = hashlib.sha256(Path(__file__).read_bytes() + drafted.parts[-4].encode()).hexdigest()[:12]
    root = llama_cpp.TOOLS / "tiny-pictures" / architecture / key
    with FileLock(llama_cpp.TOOLS / "tiny-pictures.lock"):
        if not root.is_dir():
            shutil.rmtree(root.parent, ignore_errors=True)
            _build(architecture, drafted, root.with_name("draft"))
            root.with_name("draft").rename(root)
    reference = json.loads((root / "references.json").read_text())
    return SeeingModel(root / "hf", root / "bf16.gguf", root / "mmproj-bf16.gguf", reference, root / "rows.npy")


def settings(**changes):
    given = dict(
        marks=MARKS, token_pixels=2 * VISION["patch_size"], most_tokens=MOST_TOKENS, most_count=4, rope={},
        mean=COLOURS["image_mean"], deviation=COLOURS["image_std"], tower_identity="tiny",
    )  # fmt: skip
    return Pictures(**given | changes)


def picture(seed, width, height):
    coarse = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST)


def as_file(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def claiming(width, height):
    """A PNG whose header states this size. It has the data of one pixel."""
    data = as_file(Image.new("RGB", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def as_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def _build(architecture, drafted, root):
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    folder, tokenizer = root / "hf", transformers.TokenizersBackend.from_pretrained(drafted)
    tokenizer.add_special_tokens({"extra_special_tokens": list(MARKS)})
    tokenizer.chat_template = _CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    text = json.loads((drafted / "config.json").read_text())
    kind = getattr(transformers, text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration"))
    start, pad, end = tokenizer.convert_tokens_to_ids(list(MARKS))
    config = kind.config_class(
        text_config=text, vision_config=VISION, image_token_id=pad, vision_start_token_id=start,
        vision_end_token_id=end, video_token_id=NUM_PLAIN_TOKENS + 4, architectures=[kind.__name__], dtype="bfloat16",
    )  # fmt: skip
    outer = json.loads(config.to_json_string()) | {"text_config": text}
    (folder / "config.json").write_text(json.dumps(outer))
    side = VISION["patch_size"]
    size = {"shortest_edge": 64 * (2 * side) ** 2, "longest_edge": MOST_TOKENS * (2 * side) ** 2}
    processor = transformers.Qwen2VLImageProcessor(size=size, patch_size=side, **COLOURS)
    processor.save_pretrained(folder)

    own = load_file(drafted / "model.safetensors")
    weights = {name.replace("model.", "model.language_model.", name.startswith("model.")): own[name] for name in own}
    for name, parameter in transformers.AutoModel.from_config(config.vision_config).named_parameters():
        weights[f"model.visual.{name}"] = _values(name, parameter.shape).bfloat16()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    model = kind.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        references = {name: _answer(model, tokenizer, processor, parts) for name, parts in QUESTIONS.items()}
        seen = _processed(processor, QUESTIONS["two"])
        np.save(root / "rows.npy", model.model.visual(seen["pixel_values"], seen["image_grid_thw"]).pooler_output)
    (root / "references.json").write_text(json.dumps(references))
    llama_cpp.convert([
        converter_job(architecture, folder, root / name, "--outtype", "bf16", *options, has_draft=True)
        for name, options in (("bf16.gguf", []), ("mmproj-bf16.gguf", ["--mmproj"]))
    ])  # fmt: skip


def _values(name, shape):
    """As with a token's embedding, two of the first 16 dimensions are lit, so that rounding changes no route."""
    import torch

    values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) == 1:
        values = 0.3 * values + ("norm" in name and name.endswith("weight"))
    elif name != "pos_embed.weight":
        values *= (2 if "qkv" in name else 1) / math.sqrt(shape[1:].numel())  # sharp attention
    if name.startswith("merger.linear_fc2"):
        values[:NUM_EXPERTS] = 0
        values[[3, 9]] = 4.0 * name.endswith("bias")
    return values


def _processed(processor, parts):
    return processor([picture(*part) for part in parts if not isinstance(part, str)], return_tensors="pt")


def _answer(model, tokenizer, processor, parts):
    import torch

    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    seen = _processed(processor, parts)
    pads = (MARKS[1] * (int(grid.prod()) // 4) for grid in seen["image_grid_thw"])
    first, *others = text.split(MARKS[1])
    prompt = tokenizer.encode(first + "".join(pad + other for pad, other in zip(pads, others, strict=True)))
    tokens, steps = [], []
    for _ in range(NUM_STEPS):
        ids = torch.tensor([prompt + tokens])
        kinds = (ids == model.config.image_token_id).int()
        logprobs = model(ids, mm_token_type_ids=kinds, use_cache=False, **seen).logits[0, -1].log_softmax(-1)
        top = logprobs.topk(5)
        steps.append(list(zip(top.indices.tolist(), top.values.tolist(), strict=True)))
        tokens.append(steps[-1][0][0])
    return {"prompt": prompt, "tokens": tokens, "logprobs": steps}
