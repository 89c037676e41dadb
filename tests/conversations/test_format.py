"""What version 1 has stored must keep its name and its bytes. The expected ones follow docs/conversations.md."""

import hashlib
import os
import shutil
import struct
import zlib
from types import SimpleNamespace

import cbor2
import pytest
from vllm import SamplingParams
from vllm.v1.request import Request

from strata_vllm.conversations import identity
from strata_vllm.conversations.entries import Entries, Span
from strata_vllm.conversations.prefix import Prefix


def prefix_of(tokens, salt=None):
    return Prefix(Request("id", list(tokens), SamplingParams(), None, cache_salt=salt))


def test_an_entry_is_a_header_and_its_payload(tmp_path):
    Entries(tmp_path / "model", {}).write(Span(512, b"\xab"), "layer", "bfloat16[1,2]", memoryview(b"data"))

    checksum = zlib.crc32(b"512-ab/layer/bfloat16[1,2]data")
    assert (tmp_path / "model/512-ab/layer").read_bytes() == b"STRC" + struct.pack("<III", 1, 4, checksum) + b"data"


@pytest.mark.parametrize("salt", [None, "mine"])
def test_a_key_is_the_hash_of_the_key_before_the_tokens_and_the_salt(salt):
    def key(*parts):
        return hashlib.sha256(cbor2.dumps(parts, canonical=True)).digest()

    first = key(b"strata", list(range(1024)), salt and [["cache_salt", salt]])

    spans = prefix_of(range(2000), salt).spans(1500)

    assert spans == [Span(1024, first), Span(1500, key(first, list(range(1024, 1500)), None))]


@pytest.mark.parametrize(
    ("missing", "most", "found"),
    [
        (None, 3000, 2560),
        (None, 2559, 1536),
        ((2560, "state"), 3000, 1536),
        ((2560, "kv"), 3000, 1536),
        ((2048, "kv"), 3000, 1536),
        ((1024, "kv"), 3000, 0),
    ],
)
def test_a_hit_needs_every_layer(tmp_path, missing, most, found):
    entries, prefix = Entries(tmp_path / "model", {}), prefix_of(range(3000))
    for end in (1536, 2560):
        for span, layer in [*((span, "kv") for span in prefix.spans(end)), (prefix.spans(end)[-1], "state")]:
            if (span.end, layer) != missing:
                entries.write(span, layer, "", memoryview(b"0"))

    assert prefix.longest_held(entries, {"kv"}, {"state"}, most) == found
    assert prefix_of([7, *range(1, 3000)]).longest_held(entries, {"kv"}, {"state"}, most) == 0


def folder_of(path, cache_dtype="auto", hf_overrides=None, max_model_len=4096):
    model = SimpleNamespace(hf_text_config=None, dtype="torch.bfloat16", max_model_len=max_model_len)
    cache = SimpleNamespace(
        cache_dtype=cache_dtype, kv_cache_dtype_skip_layers=[], mamba_cache_dtype="auto", mamba_ssm_cache_dtype="auto"
    )
    config = SimpleNamespace(
        model_config=model, cache_config=cache, attention_config=SimpleNamespace(indexer_kv_dtype="auto")
    )
    checkpoint = SimpleNamespace(path=path, gguf=SimpleNamespace(paths=[path]), adjustments=hf_overrides or {})
    return identity.folder_name(identity.describe(checkpoint, config))


def test_only_what_changes_the_bytes_changes_a_models_folder(tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(b"weights")
    (tmp_path / "link.gguf").symlink_to(path)
    yarn = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}

    assert folder_of(path) == folder_of(tmp_path / "link.gguf") == folder_of(path, max_model_len=100)
    assert len({folder_of(path), folder_of(path, cache_dtype="fp8"), folder_of(path, hf_overrides=yarn)}) == 3


def test_a_file_replaced_with_its_size_and_date_is_another_model(tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(b"weights")
    (other := tmp_path / "other.gguf").write_bytes(b"WEIGHTS")
    shutil.copystat(path, other)
    before = folder_of(path)

    os.replace(other, path)

    assert folder_of(path) != before
