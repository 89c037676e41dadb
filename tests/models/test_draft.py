import shutil

import pytest

from strata_vllm.errors import StrataError
from strata_vllm.launch.finding.draft import with_draft
from strata_vllm.launch.finding.locate import open_checkpoint
from tests.gguf.editing import editable
from tests.support.tiny_models import tiny_drafted, tiny_model


def find_draft(model, setting):
    draft = with_draft(open_checkpoint(str(model), mtp=setting), setting).draft
    return draft.path if draft else None


def place(source, target):
    target.parent.mkdir(exist_ok=True)
    return shutil.copy(source, target)


@pytest.fixture
def model(tmp_path):
    return place(tiny_model("qwen35moe").quantized, tmp_path / "Q8_0" / "m.gguf")


def separate_draft():
    return editable("qwen35moe", tiny_drafted("qwen35moe").gguf)


@pytest.mark.parametrize("form", ["quantized", "folder"])
def test_a_block_inside_the_model_counts_only_when_it_is_used(form):
    plain = open_checkpoint(str(getattr(tiny_drafted("qwen4exp"), form)))
    drafted = with_draft(plain, "auto")
    assert drafted.draft.path == plain.path
    assert drafted.spec.expert_bytes == plain.spec.expert_bytes * 5 // 4
    assert plain.spec.dense_bytes < drafted.spec.dense_bytes < 2 * plain.spec.dense_bytes
    assert with_draft(plain, "off") == plain


@pytest.mark.parametrize(
    "name",
    ["Q8_0/mtp-x.gguf", "Q8_0/MTP/mtp-x.gguf", "MTP/mtp-x.gguf", "mtp/MTP-X.GGUF", "mtp-x.gguf", "Q8_0/x-head.gguf"],
)
def test_a_file_is_found_beside_the_model_or_above_it(model, tmp_path, name):
    place(tiny_drafted("qwen35moe").quantized, model.with_name("a-whole-model-with-a-block.gguf"))
    assert find_draft(model, "auto") is None
    path = place(tiny_drafted("qwen35moe").gguf, tmp_path / name)
    assert find_draft(model, "auto") == path


def test_the_models_namesake_comes_first_and_then_the_smallest_that_belongs(model):
    place(tiny_drafted("qwen4exp").gguf, model.with_name("mtp-other.gguf"))
    model.with_name("mtp-empty.gguf").touch()
    whole = separate_draft().write(model.with_name("mtp-whole.gguf"))
    shared = separate_draft().keep(lambda name: name.startswith("blk.")).write(model.with_name("mtp-shared.gguf"))
    assert shared.stat().st_size < whole.stat().st_size

    assert find_draft(model, "auto") == shared
    assert find_draft(model, "auto") != whole.rename(model.with_name("mtp-m.gguf")) == find_draft(model, "auto")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d.set("{arch}.expert_count", 8), "another model than m.gguf: it has 8 experts, fewer than"),
        (lambda d: d.set("{arch}.embedding_length", 64), "another model than m.gguf: its hidden_size is 64, not 128"),
        (lambda d: d.set("tokenizer.ggml.tokens", d.keys["tokenizer.ggml.tokens"][0][::-1]), "vocabulary differs"),
        (lambda d: d.drop("blk.4.nextn.eh_proj.weight"), "lacks the tensor 'blk.4.nextn.eh_proj.weight'"),
        (lambda d: d.keep(lambda name: "blk." not in name), "holds no MTP block"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_name(model, change, cause):
    path = change(separate_draft()).write(model.with_name("mtp-x.gguf"))
    with pytest.raises(StrataError, match=f"mtp-x.gguf.*{cause}"):
        find_draft(model, str(path))
    assert find_draft(model, "auto") is None


@pytest.mark.parametrize(("num_experts", "starts"), [(8, [0, 8]), (12, [0, 4]), (6, [0, 6, 10])])
def test_a_pruned_model_holds_the_originals_draft_as_several_layers(model, num_experts, starts):
    editable("qwen35moe").prune(num_experts).write(model)
    pruned = open_checkpoint(str(model))
    drafted = with_draft(pruned, str(tiny_drafted("qwen35moe").gguf))
    whole, layers = drafted.draft.gguf.experts, drafted.draft.gguf.layers
    assert [(layer.down.offset - whole.down.offset) / whole.down.stride for layer in layers] == starts
    assert drafted.spec.expert_bytes == pruned.spec.expert_bytes * (4 + len(starts)) // 4


def test_other_wrong_paths_are_refused(model):
    other, folder = tiny_drafted("qwen4exp").gguf, tiny_model("qwen35moe").folder
    for path, setting, cause in (
        (model, other, "its architecture is 'qwen4exp', not 'qwen35moe'"),
        (model, model.with_name("absent"), "there is no file"),
        (model, model.parent, "is a folder"),
        (folder, other, "drafts with its own MTP block"),
        (folder, folder, "holds no MTP block"),
    ):
        with pytest.raises(StrataError, match=cause):
            find_draft(path, str(setting))
