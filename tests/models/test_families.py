"""What is particular to a family stays in its file."""

import re

import pytest
from transformers import AutoTokenizer

from benchmarks.harness.server import ROOT
from benchmarks.planning.sample_rigs import named_rig, read_model
from strata_placement.errors import PlanError
from strata_placement.saved_plan import saved_plan_path
from strata_vllm.errors import StrataError
from strata_vllm.launch.finding.locate import open_checkpoint
from strata_vllm.models.common.family import families, gguf_families
from strata_vllm.models.common.gguf_model import open_gguf
from tests.gguf.editing import Kind, editable
from tests.support import tiny_pooled
from tests.support.planning import pack_path, plan_for
from tests.support.tiny_models import ARCHITECTURES, END_OF_TEXT, tiny_model


def test_no_other_file_names_an_architecture():
    """Patches aside, each of which is written for one class of vLLM's."""
    names = [*gguf_families(), *(kind for family in families() for kind in family.model_types)]
    sources = [path for folder in ("strata_vllm", "placement", "kernels") for path in (ROOT / folder).rglob("*.py")]
    naming = {path.parent for path in sources if re.search("|".join(names), path.read_text(), re.IGNORECASE)}
    assert naming == {ROOT / "strata_vllm" / "models"}


def test_every_gguf_family_has_a_tiny_model():
    assert set(gguf_families()) == {*ARCHITECTURES, *tiny_pooled.PRE_TOKENIZERS, "gpt-oss"}


def test_what_the_first_release_stored_keeps_its_name(tmp_path):
    checkpoint = open_checkpoint(str(pack_path("iq3_s")))
    assert saved_plan_path(tmp_path, checkpoint.spec).stem == "47bd20069b70fe32"
    assert checkpoint.profile_name == "5a6f52245202727c"


def test_no_stage_is_left_with_only_dense_layers():
    model, rig = read_model(tiny_model("glm4moe").gguf), named_rig("four-equal")
    assert model.expert_layers == [1, 2, 3]
    with pytest.raises(PlanError, match="a stage of layers 0-0, with no experts"):
        plan_for(model, rig, split="1", max_model_len=None)
    plan = plan_for(model, rig, max_model_len=None, helpers="none")
    assert all(stage.num_experts for each in (plan, *plan.runners_up) for stage in each.stages)


def test_glm_sets_its_mtp_block_aside(tmp_path):
    model = editable("glm4moe").add("blk.4.nextn.enorm.weight", 128)
    model.keys |= {"glm4moe.block_count": (5, Kind.UINT32), "glm4moe.nextn_predict_layers": (1, Kind.UINT32)}
    spec = read_model(model.write(tmp_path / "m.gguf"))
    assert (len(spec.layers), spec.draft) == (4, None)


def test_glm_refuses_another_kind_of_router(tmp_path):
    model = editable("glm4moe")
    model.keys["glm4moe.expert_gating_func"] = 1, Kind.UINT32
    with pytest.raises(StrataError, match=r"expert_gating_func.* only by a sigmoid"):
        open_gguf(model.write(tmp_path / "m.gguf"))


def test_glm_ends_a_reply_where_the_user_or_a_tool_would_speak_and_takes_digits_in_threes(tmp_path):
    model = open_gguf(tiny_model("glm4moe").gguf)
    assert {END_OF_TEXT + 6, END_OF_TEXT + 7} <= set(model.generation_config["eos_token_id"])
    splitter = AutoTokenizer.from_pretrained(model.write_model_folder(tmp_path)).backend_tokenizer.pre_tokenizer
    assert [piece for piece, _ in splitter.pre_tokenize_str("It's12345")] == ["It", "'s", "123", "45"]
