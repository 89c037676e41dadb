"""--hf-overrides that are made of a config's own keys, with odd values, as far as a plan."""

import functools
import json

import atheris

from benchmarks.planning.sample_rigs import named_rig
from strata_placement.options import PlanOptions
from strata_placement.planner import make_plan
from strata_vllm.launch.finding.locate import open_checkpoint
from strata_vllm.models.common.overriding import with_overrides
from tests.fuzz.headers import FLOATS, NUMBERS, TEXTS
from tests.support.planning import alone
from tests.support.tiny_models import tiny_model

ROPE_KEYS = ["rope_type", "type", "factor", "original_max_position_embeddings", "rope_theta", "mrope_section"]
NESTING_KEYS = ["text_config", "rope_parameters", "rope_scaling"]


@functools.cache
def _checkpoints():
    models = [tiny_model(name) for name in ("qwen4exp", "qwen3moe", "granitemoe")]
    return [open_checkpoint(str(path)) for model in models for path in (model.gguf, model.folder)]


def read(data, folder):
    choices = atheris.FuzzedDataProvider(data)
    plain = choices.PickValueInList(_checkpoints())
    checkpoint = with_overrides(plain, _object(choices, list(plain.config), depth=3))
    json.dumps(checkpoint.adjustments, sort_keys=True)
    make_plan(checkpoint.spec, alone(named_rig("equal-pair"), 0), PlanOptions())


def _object(choices, keys, depth):
    given = {}
    for _ in range(choices.ConsumeIntInRange(0, 3)):
        key = choices.PickValueInList(choices.PickValueInList([keys, ROPE_KEYS, NESTING_KEYS]))
        kind = choices.ConsumeIntInRange(0, 5 if depth else 3)
        plain = [NUMBERS, FLOATS, TEXTS, [None, True, [], [1]]]
        given[key] = choices.PickValueInList(plain[kind]) if kind < 4 else _object(choices, keys, depth - 1)
    return given
