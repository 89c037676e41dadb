import pytest
from transformers import AutoTokenizer, GenerationConfig

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf import folder
from strata_vllm.formats.gguf.header import read_header
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.tokenizer import build_tokenizer, read_vocabulary
from strata_vllm.models.common.family import splittings
from strata_vllm.models.common.gguf_model import open_gguf
from tests.gguf.editing import Kind, editable
from tests.support import llama_cpp
from tests.support.tiny_models import ARCHITECTURES, END_OF_TEXT, tiny_model


def write(model, tmp_path):
    return open_gguf(model.write(tmp_path / "m.gguf")).write_model_folder(tmp_path)


def llama_cpp_tokenizer(name):
    path = llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf"
    metadata = read_header(path).metadata | {"tokenizer.ggml.pre": name}
    return path, build_tokenizer(read_vocabulary(Metadata(path, metadata), splittings()))


@pytest.mark.parametrize("name", ["qwen2", "qwen35", "starcoder", "gpt-2"])
def test_llama_cpp_cases(name):
    path, tokenizer = llama_cpp_tokenizer(name)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) > 40
    tokenizer.normalizer = None  # Qwen's own tokenizers apply NFC, and llama.cpp does not
    assert [tokenizer.encode(text).ids for text in texts] == expected


def test_granite_tokenizer_is_the_original(tmp_path):
    tiny = tiny_model("granitemoe")
    ours = AutoTokenizer.from_pretrained(open_gguf(tiny.gguf).write_model_folder(tmp_path))
    original = AutoTokenizer.from_pretrained(tiny.folder)
    assert ours.get_vocab() == original.get_vocab()
    for text in ("The router's  123 experts,\n\n\tthen   4", "cafe\u0301 \U0001f999<|im_end|> <think>"):
        assert ours.encode(text) == original.encode(text)
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_chat_template_and_added_tokens(architecture, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(open_gguf(tiny_model(architecture).gguf).write_model_folder(tmp_path))
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "<think>hi"}], return_dict=False)
    assert [token - END_OF_TEXT for token in ids if token >= END_OF_TEXT] == [1, 3, 2]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "user\n<think>hi\n"
    assert tokenizer.eos_token == "<|im_end|>"
    is_normalized = tokenizer.encode("e\u0301") == tokenizer.encode("\u00e9")
    assert is_normalized == architecture.startswith("qwen")


def test_add_bos(tmp_path):
    plain = AutoTokenizer.from_pretrained(write(editable("qwen3moe"), tmp_path))
    model = editable("qwen3moe").set("tokenizer.ggml.add_bos_token", True, Kind.BOOL)
    assert AutoTokenizer.from_pretrained(write(model, tmp_path)).encode("fox") == [END_OF_TEXT, *plain.encode("fox")]


def test_named_chat_templates(tmp_path):
    model = editable("qwen3moe").set("tokenizer.chat_templates", ["tool_use"], Kind.ARRAY, Kind.STRING)
    model.set("tokenizer.chat_template.tool_use", "tools!", Kind.STRING)
    templates = AutoTokenizer.from_pretrained(write(model, tmp_path)).chat_template
    assert set(templates) == {"default", "tool_use"}
    assert templates["tool_use"] == "tools!"


def test_generation_config(tmp_path):
    model = editable("qwen4exp").set("tokenizer.ggml.eot_token_id", 7, Kind.UINT32).set("{arch}.ple.eos_token_id", 9)
    model.set("general.sampling.temp", 0.7, Kind.FLOAT32).set("general.sampling.top_k", 20, Kind.INT32)
    config = GenerationConfig.from_pretrained(write(model, tmp_path))
    assert config.eos_token_id == [END_OF_TEXT + 2, 7, END_OF_TEXT, 9]
    assert (config.temperature, config.top_k) == (0.7, 20)


def test_damaged_merge_leaves_no_folder(tmp_path):
    with pytest.raises(StrataError, match="merge 'no such'"):
        write(editable("qwen3moe").set("tokenizer.ggml.merges", ["no such"]), tmp_path)
    assert not list(tmp_path.glob("models/*"))


def test_folder_is_keyed_by_contents(tmp_path, monkeypatch):
    tiny = tiny_model("qwen3moe")
    first = open_gguf(tiny.gguf).write_model_folder(tmp_path)
    assert first.name.startswith(f"{folder.FORMAT_VERSION}-")
    assert write(editable("qwen3moe").set("tokenizer.chat_template", "other"), tmp_path) != first
    monkeypatch.delattr(folder, "build_tokenizer")  # reuse must not build again
    assert open_gguf(tiny.quantized).write_model_folder(tmp_path) == first


def test_another_server_finishes_first(tmp_path, monkeypatch):
    model = open_gguf(tiny_model("qwen3moe").gguf)

    def build_slowly(vocabulary):
        monkeypatch.undo()
        model.write_model_folder(tmp_path)
        return build_tokenizer(vocabulary)

    monkeypatch.setattr(folder, "build_tokenizer", build_slowly)
    written = model.write_model_folder(tmp_path)
    assert list(written.parent.iterdir()) == [written]
    assert (written / "tokenizer.json").is_file()


def test_unwritable_state_dir(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    with pytest.raises(StrataError, match="--strata-state-dir"):
        open_gguf(tiny_model("qwen3moe").gguf).write_model_folder(tmp_path / "file")
