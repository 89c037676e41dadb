"""Well-formed GGUF headers with odd metadata. Changed bytes alone seldom get past the header's own checks."""

import functools
import struct

import atheris
import gguf

from tests.support.tiny_models import ARCHITECTURES, tiny_model

Kind = gguf.GGUFValueType
FORMATS = {Kind.UINT32: "I", Kind.INT32: "i", Kind.UINT64: "Q", Kind.FLOAT32: "f", Kind.FLOAT64: "d", Kind.BOOL: "?"}
NUMBERS = [0, 1, 2, 3, 7, 64, 127, 383, 384, 1025, 1 << 16, (1 << 31) - 1, 1 << 63, -1]
FLOATS = [0.0, -1.0, 1e-45, 0.5, 1.0, 2.0, 3e38, float("inf"), float("nan")]
TEXTS = ["", " ", "a", "a a", "yarn", "linear", "default", "<|endoftext|>", "\x1b[2J\n", "{{", *ARCHITECTURES]
# Keys that Strata reads and the tiny models lack.
OPTIONAL = {
    "general.alignment": (32, Kind.UINT32),
    **{f"general.sampling.{key}": (1.0, Kind.FLOAT32) for key in ("temp", "top_p", "min_p", "penalty_repeat")},
    "general.sampling.top_k": (1, Kind.INT32),
    "{}.rope.scaling.type": ("yarn", Kind.STRING),
    "{}.rope.scaling.factor": (2.0, Kind.FLOAT32),
    "{}.rope.scaling.original_context_length": (2048, Kind.UINT32),
    **{f"{{}}.rope.{key}": (2.0, Kind.FLOAT32) for key in ("scale_linear", "scaling.attn_factor")},
    "{}.attention.causal": (True, Kind.BOOL),
    "{}.expert_group_count": (1, Kind.UINT32),
    "general.type": ("model", Kind.STRING),
    "general.sampling.penalty_last_n": (0, Kind.INT32),
    "{}.nextn_predict_layers": (1, Kind.UINT32),
    **{f"tokenizer.ggml.{role}_token_id": (1, Kind.UINT32) for role in ("bos", "eot", "unknown", "padding", "fim_pad")},
    **{f"tokenizer.ggml.add_{role}_token": (True, Kind.BOOL) for role in ("bos", "eos")},
    "tokenizer.chat_templates": (["a"], Kind.ARRAY, Kind.STRING),
    "tokenizer.chat_template.a": ("", Kind.STRING),
    **{f"split.{key}": (1, Kind.UINT32) for key in ("no", "count", "tensors.count")},
}


@functools.cache
def _models(*paths):
    """Each one's keys, its number of tensors and their descriptions."""
    models = []
    for path in paths or [tiny_model(name).gguf for name in ARCHITECTURES]:
        reader = gguf.GGUFReader(path)
        keys = {key: (field.contents(), *field.types) for key, field in reader.fields.items() if key[:5] != "GGUF."}
        tensors = b"".join(part.tobytes() for tensor in reader.tensors for part in tensor.field.parts)
        models.append((keys, len(reader.tensors), tensors))
    return models


def originals():
    return [_header(*model) for model in _models()]


def edited(data, *paths):
    """Of one of these files, or else of a tiny model."""
    choices = atheris.FuzzedDataProvider(data)
    keys, *tensors = choices.PickValueInList(_models(*paths))
    keys = dict(keys)
    known = {key.format(keys["general.architecture"][0]): entry for key, entry in OPTIONAL.items()} | keys
    while choices.remaining_bytes():
        key = choices.PickValueInList(list(known))
        value, kind, *item = keys.get(key, known[key])
        action = choices.ConsumeIntInRange(0, 7)
        if action == 0:
            keys[key] = known[key]
        elif action == 1:
            keys.pop(key, None)
        elif action == 2:
            kind = choices.PickValueInList([*FORMATS, Kind.STRING])
            keys[key] = (_value(choices, kind), kind) if choices.ConsumeBool() else ([], Kind.ARRAY, kind)
        elif kind != Kind.ARRAY:
            keys[key] = (_value(choices, kind), kind)
        else:
            place = choices.ConsumeIntInRange(0, len(value))
            new = choices.PickValueInList(value) if value and action == 3 else _value(choices, *item)
            keys[key] = ([*value[:place], new, *value[place + 1 :]], kind, *item)
    return _header(keys, *tensors)


def _value(choices, kind):
    if kind == Kind.STRING:
        return choices.PickValueInList(TEXTS) if choices.ConsumeBool() else choices.ConsumeUnicodeNoSurrogates(8)
    if kind in (Kind.FLOAT32, Kind.FLOAT64):
        return choices.PickValueInList(FLOATS)
    number = choices.PickValueInList(NUMBERS) if choices.ConsumeBool() else choices.ConsumeIntInRange(0, 255)
    return struct.unpack_from(f"<{FORMATS[kind]}", (number % (1 << 64)).to_bytes(8, "little"))[0]


def _header(keys, num_tensors, tensors):
    entries = (_packed(key, Kind.STRING) + struct.pack("<I", each[1]) + _packed(*each) for key, each in keys.items())
    return b"".join([b"GGUF", struct.pack("<IQQ", 3, num_tensors, len(keys)), *entries, tensors])


def _packed(value, kind, item=None):
    if kind == Kind.ARRAY:
        return struct.pack("<IQ", item, len(value)) + b"".join(_packed(each, item) for each in value)
    if kind == Kind.STRING:
        return struct.pack("<Q", len(value.encode())) + value.encode()
    return struct.pack(f"<{FORMATS[kind]}", value)
