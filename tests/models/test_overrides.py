"""--hf-overrides, in the planner's config and in transformers'."""

import json
import pickle
import shutil

import pytest
from transformers import AutoConfig

from strata_vllm.errors import StrataError
from strata_vllm.launch.finding.locate import open_checkpoint
from strata_vllm.models.common.handover import hand_over_checkpoint, take_over_checkpoint
from strata_vllm.models.common.overriding import with_overrides
from tests.support.tiny_models import tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
OWN = {"rope_theta": 5000.0, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
SPELLINGS = [
    {"rope_parameters": YARN},
    {"rope_parameters": OWN | YARN},
    {"text_config": {"rope_parameters": YARN}},
    {"text_config": {"rope_parameters": OWN | YARN}},
    {"rope_scaling": YARN},
    {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    {"rope_parameters": YARN, "max_position_embeddings": 16384},
    YARN,
]


def with_config(architecture, folder, change):
    shutil.copytree(tiny_model(architecture).folder, folder)
    (folder / "config.json").write_text(json.dumps(change(json.loads((folder / "config.json").read_text()))))
    return open_checkpoint(str(folder))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def nest(text):
        return {
            "model_type": "qwen3_5_moe",
            "architectures": ["Qwen3_5MoeForConditionalGeneration"],
            "text_config": text,
        }

    tiny, folder = tiny_model("qwen35moe"), tmp_path_factory.mktemp("overrides")
    gguf, nested = open_checkpoint(str(tiny.gguf)), with_config("qwen35moe", folder / "nested", nest)
    return {
        "gguf": (gguf, gguf.gguf.write_model_folder(folder)),
        "flat": (open_checkpoint(str(tiny.folder)), tiny.folder),
        "nested": (nested, nested.path),
    }


@pytest.mark.parametrize("form", ["gguf", "flat", "nested"])
@pytest.mark.parametrize("given", SPELLINGS)
def test_every_spelling_of_yarn_keeps_the_rope_and_stretches_the_context(models, form, given):
    plain, folder = models[form]
    checkpoint = with_overrides(plain, given)
    theirs = pickle.loads(pickle.dumps(checkpoint.overrides))(AutoConfig.from_pretrained(folder)).get_text_config()

    assert checkpoint.config["rope_parameters"] == theirs.rope_parameters == OWN | YARN
    assert checkpoint.config["max_position_embeddings"] == theirs.max_position_embeddings == 16384
    assert checkpoint.profile_name == plain.profile_name
    assert take_over_checkpoint(hand_over_checkpoint(checkpoint, given), False).config == checkpoint.config


def test_an_older_config_keeps_the_base_beside_its_scaling(tmp_path):
    def older(config):
        return {k: v for k, v in config.items() if k != "rope_parameters"} | {
            "rope_theta": 5000.0,
            "rope_scaling": None,
        }

    plain = with_config("qwen3moe", tmp_path / "m", older)
    for given, theta in (({"rope_scaling": YARN}, 5000.0), ({"rope_scaling": YARN, "rope_theta": 9e4}, 9e4)):
        checkpoint = with_overrides(plain, given)
        theirs = checkpoint.overrides(AutoConfig.from_pretrained(plain.path))
        theirs.standardize_rope_params()
        assert checkpoint.config["rope_parameters"] == theirs.rope_parameters == YARN | {"rope_theta": theta}


@pytest.mark.parametrize(
    ("form", "given", "is_as_given"),
    [
        ("gguf", {"rope_parameters": OWN | YARN}, True),
        ("gguf", {"num_experts_per_tok": 1}, True),
        ("nested", {"text_config": {"rope_parameters": YARN}}, True),
        ("gguf", {"rope_parameters": YARN}, False),  # plain vLLM drops rope_theta
        ("nested", {"rope_parameters": OWN | YARN}, False),  # and leaves the text model as it is
        ("nested", {"num_experts_per_tok": 1}, False),
    ],
)
def test_saved_state_is_filed_under_the_given_overrides_only_if_plain_vllm_follows_them(
    models, form, given, is_as_given
):
    assert (with_overrides(models[form][0], given).adjustments == given) == is_as_given


def test_other_factors_file_state_apart(models):
    plain = models["gguf"][0]
    all_given = [{}, *({"rope_type": "yarn", "factor": factor} for factor in (2, 4))]
    assert len({json.dumps(with_overrides(plain, given).adjustments) for given in all_given}) == 3


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("yarn", "must be a JSON object"),
        ({"text_config": 4}, "must be a JSON object"),
        ({"rope_scaling": "yarn"}, "rope_scaling is 'yarn', but must be an object"),
        ({"rope_parameters": {"rope_type": "YaRN", "factor": 4}}, "is 'YaRN'. This model takes default, yarn"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 4}}, "This model takes default, yarn"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "factor is missing"),
        ({"rope_parameters": {"factor": 4}}, "a factor and no rope_type"),
        ({"rope_parameters": YARN | {"factor": "4"}}, "factor is '4', but must be a positive number"),
        ({"rope_parameters": YARN | {"factor": 0.5}}, "must be 1 or more"),
        ({"rope_parameters": YARN | {"factor": 1e9}}, "67,108,864 tokens at most"),
        ({"rope_parameters": YARN, "max_position_embeddings": 20000}, "YaRN reaches 16,384"),
        ({"rope_parameters": YARN, "text_config": {"rope_scaling": {"factor": 2}}}, "'factor' as both 4.0 and 2"),
        ({"num_experts_per_tok": 17}, "at most the model's 16"),
        ({"num_experts_per_tok": "4"}, "must be a positive whole number"),
        ({"rms_norm_eps": "1e-6"}, "is '1e-6', but must be a positive number"),
        ({"rms_norm_eps": float("nan")}, "is nan, but must be a positive number"),
        ({"rms_norm_eps": 10**400}, "but must be a positive number"),
        ({"num_experts_per_tok": True}, "must be a positive whole number"),
        ({"norm_topk_prob": 1}, "is 1, but must be true or false"),
        ({"num_hidden_layers": 2}, "cannot change num_hidden_layers: the GGUF's tensors make it 4"),
    ],
)
def test_refusals(models, given, cause):
    with pytest.raises(StrataError, match=f"^--hf-overrides.*{cause}"):
        with_overrides(models["gguf"][0], given)
