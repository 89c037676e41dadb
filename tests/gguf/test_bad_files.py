import os
import shutil
import struct

import pytest

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.shards import NGRAM_TABLE
from strata_vllm.models.common.gguf_model import open_gguf
from tests.gguf.editing import Editable, Kind, editable
from tests.support.tiny_models import tiny_model


def refusal(path):
    with pytest.raises(StrataError) as caught:
        open_gguf(path)
    return str(caught.value)


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(num_tensors=0, num_keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, num_tensors, num_keys)


def tensor(*dims, name=b"t", kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset)


def integer(key, value):
    return text(key) + struct.pack("<II", 4, value)


BAD_HEADERS = {
    "not a GGUF file": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "ends inside its header": b"GGUF",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 1, 1),
    "tensors, and the limit is 65,536": start(num_tensors=1 << 60),
    "keys, and the limit is 16,384": start(num_keys=1 << 60),
    "bytes of header, and the limit is 134,217,728": start(num_keys=1) + struct.pack("<Q", (1 << 64) - 1),
    "array items, and the limit is 4,194,304": start(num_keys=1) + text(b"k") + struct.pack("<IIQ", 9, 8, 1 << 40),
    "nested array": start(num_keys=1) + text(b"k") + struct.pack("<IIQ", 9, 9, 1),
    "unknown value type (77)": start(num_keys=1) + text(b"k") + struct.pack("<I", 77),
    "key 'k' twice": start(num_keys=2) + 2 * integer(b"k", 1),
    "alignment, 0,": start(num_keys=1) + integer(b"general.alignment", 0),
    "5 dimensions": start(1) + tensor(1, 1, 1, 1, 1),
    "has shape ()": start(1) + tensor(),
    "has shape (0, 4)": start(1) + tensor(4, 0),
    "sizes go from 1 to 4,294,967,296": start(1) + tensor(1 << 50),
    "unsupported type F8_E4M3": start(1) + tensor(64, kind=43),
    "unsupported type id 137": start(1) + tensor(64, kind=137),
    "not whole Q4_K blocks": start(1) + tensor(100, kind=12),
    "not aligned": start(1) + tensor(4, offset=3),
    "'t' and 'u' overlap": start(2) + tensor(64) + tensor(64, name=b"u", offset=32),
    "repeats the tensor 't'": start(2) + tensor(8) + tensor(8, offset=32) + bytes(100),
    "lacks the key 'general.architecture'": start(),
}


@pytest.mark.parametrize("cause", BAD_HEADERS)
def test_bad_header(cause, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(BAD_HEADERS[cause])
    assert cause in refusal(path)


def test_cut_anywhere(tmp_path):
    path = shutil.copy(tiny_model("qwen4exp").gguf, tmp_path)
    for size in (os.path.getsize(path) - 1, 1 << 20, *range(20000, 4, -331)):
        os.truncate(path, size)
        assert f"is truncated: it has {size:,} bytes" in refusal(path)


def named(architecture, model):
    return model.set("general.architecture", architecture)


BAD_MODELS = {
    "unsupported architecture 'mixtral'": lambda m: named("mixtral", m),
    "dense model ('llama')": lambda m: named("llama", m).set("{arch}.block_count", 2, Kind.UINT32),
    "multimodal projector": lambda m: named("clip", m),
    "only an MTP draft": lambda m: m.keep(lambda name: "blk." not in name).add("blk.4.nextn.enorm.weight", 128),
    "only an n-gram table": lambda m: m.keep(lambda name: name == NGRAM_TABLE),
    "lacks the n-gram table": lambda m: m.drop(NGRAM_TABLE),
    "forks of llama.cpp": lambda m: m.drop(NGRAM_TABLE).add("ple_ngram_embd.0.weight", 251, 32),
    "Hadamard": lambda m: m.set("prism.hadamard.size", 128, Kind.UINT32),
    "lacks the key 'qwen4exp.ssm.state_size'": lambda m: m.drop("{arch}.ssm.state_size"),
    "is '128', but must be an integer": lambda m: m.set("{arch}.embedding_length", "128", Kind.STRING),
    "from 1 to 1,024": lambda m: m.set("{arch}.block_count", 4_000_000_000),
    "is 17, but must be an integer from 1 to 16": lambda m: m.set("{arch}.expert_used_count", 17),
    "is 0, but must be an integer": lambda m: m.set("{arch}.attention.head_count_kv", 0),
    "a divisor of ssm.time_step_rank": lambda m: m.set("{arch}.ssm.group_count", 4),
    "is nan, but must be a positive number": lambda m: m.set("{arch}.rope.freq_base", float("nan")),
    "an array of 4 bool": lambda m: m.set("{arch}.attention.recurrent_layers", [True]),
    "a split of half": lambda m: m.set("{arch}.rope.dimension_sections", [1, 1, 1, 0]),
    "none, linear or yarn": lambda m: m.set("{arch}.rope.scaling.type", "longrope", Kind.STRING),
    "a multiple of the compress ratio": lambda m: m.set("{arch}.attention.indexer.top_k", 2047),
    "a linear-attention layer": lambda m: m.set("{arch}.ple.layers", [3]),
    "running sums": lambda m: m.set("{arch}.ple.head_offsets", [0, 1, 2, 1 << 40]),
    "63 bits": lambda m: m.set("{arch}.ple.layer_multipliers", [1, 2, 1 << 63]),
    "lacks the tensor 'blk.2.ssm_a'": lambda m: m.drop("blk.2.ssm_a"),
    "lacks the tensor 'blk.3.ffn_up_exps.weight'": lambda m: m.drop("blk.3.ffn_up_exps.weight"),
    "has shape (16, 128), but the metadata implies (32, 128)": lambda m: m.set("{arch}.expert_count", 32),
    "has shape (1000, 32), but the metadata implies (1152, 32)": lambda m: m.add(NGRAM_TABLE, 1000, 32),
    "no place for: 'blk.0.ffn_up_exps.scale'": lambda m: m.add("blk.0.ffn_up_exps.scale", 16),
    "no place for: 'blk.4.attn_q.weight'": lambda m: m.add("blk.4.attn_q.weight", 4, 4),
    "tokenizer.ggml.pre 'tekken'": lambda m: m.set("tokenizer.ggml.pre", "tekken"),
    "tokenizer.ggml.model 'llama'": lambda m: m.set("tokenizer.ggml.model", "llama"),
    "is 384, but must be an integer from 0 to 383": lambda m: m.set("tokenizer.ggml.eos_token_id", 384),
    "an array of 384 int": lambda m: m.set("tokenizer.ggml.token_type", [1, 1]),
    "short names": lambda m: m.set("tokenizer.chat_templates", ["../up"], Kind.ARRAY, Kind.STRING),
}


@pytest.mark.parametrize("cause", BAD_MODELS)
def test_bad_model(cause, tmp_path):
    assert cause in refusal(BAD_MODELS[cause](editable("qwen4exp")).write(tmp_path / "m.gguf"))


def test_granite_with_a_shared_expert(tmp_path):
    model = editable("granitemoe").set("{arch}.expert_shared_feed_forward_length", 64, Kind.UINT32)
    assert "GraniteMoeShared" in refusal(model.write(tmp_path / "m.gguf"))


def test_text_from_the_file_is_escaped_and_short(tmp_path):
    message = refusal(named("\x1b[2J" + "a" * 5000, editable("qwen3moe")).write(tmp_path / "m.gguf"))
    assert r"'\x1b[2Jaaa" in message
    assert "\x1b" not in message
    assert "a" * 120 not in message and len(message) < len(str(tmp_path)) + 400  # it lists the architectures


@pytest.fixture
def shards(tmp_path):
    return editable("qwen3moe").write_shards(tmp_path)


@pytest.mark.parametrize("missing", [0, 2])
def test_missing_shard(shards, missing):
    shards[missing].unlink()
    assert f"lacks 1 of the model's 3 shards: '{shards[missing].name}'" in refusal(shards[1])


def test_shard_in_the_wrong_place(shards):
    shutil.copy(shards[1], shards[2])
    assert "named as shard 3 of 3, but its header has split.no=1" in refusal(shards[0])


def test_renamed_shard(shards):
    assert "named as shard 1 of 1" in refusal(shards[0].rename(shards[0].with_name("whole.gguf")))


def test_shard_of_another_model(shards, tmp_path):
    shutil.copy(editable("granitemoe").write_shards(tmp_path / "other", max_tensors=14)[1], shards[1])
    assert "do not belong together" in refusal(shards[0])


def test_shared_table_shard_need_not_be_numbered(tmp_path):
    model = editable("qwen4exp")
    table = model.tensors[NGRAM_TABLE] = model.tensors.pop(NGRAM_TABLE)
    first, second = model.write_shards(tmp_path, max_tensors=len(model.tensors) - 1)
    Editable(model.keys, {NGRAM_TABLE: table}).write(second)
    assert open_gguf(first).ngram_table.path == second
