"""Write into docs/models.md which of vLLM's classes with experts are served from safetensors, and which are refused.

vLLM's source is read, and not imported: some classes import only with their own kind of card.
"""

import ast
import importlib.util
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from strata_vllm.models.common.classes import verdict_on
from strata_vllm.models.common.family import families

DOC = Path(__file__).resolve().parents[2] / "docs" / "models.md"
START, END = "<!-- python -m benchmarks.accuracy.class_list -->\n", "<!-- The list ends. -->\n"
# They share code with a class that has experts, and have none.
DENSE = frozenset(
    {
        "Alpamayo2Edge", "Cosmos3EdgeForConditionalGeneration", "MiniCPM3ForCausalLM", "MiniCPMO",
        "MiniCPMOcrForConditionalGeneration", "MiniCPMV", "MiniCPMV4_6ForConditionalGeneration",
        "PanguEmbeddedForCausalLM", "Qwen3ASRForConditionalGeneration", "Qwen3ASRRealtimeGeneration",
        "Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration",
    }
)  # fmt: skip

_TABLES = "_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS"  # the rest draft or pool
_BUILDS_EXPERTS = re.compile(r"FusedMoEFactory\(|fused_experts\(|\(RoutedExperts\)|^class \w+Mo[eE]\(", re.MULTILINE)
_IMPORT = re.compile(
    r"^\s*from (vllm\.models\.|vllm\.model_executor\.models\.|\.)(\w+)[\w.]* import (\([^)]*\)|.*)", re.M
)
_MODEL_PART = re.compile(r"CausalLM|ConditionalGeneration|Model\b|DecoderLayer|Mo[eE]")
_COMMON = "common", "interfaces", "registry", "transformers", "utils"


def classes_with_experts() -> set[str]:
    """Those whose module builds experts, or takes a part of a model from one that does."""
    found = set()
    for node in ast.parse(_source("model_executor/models/registry")).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in _TABLES:
            for name, (module, kind) in ast.literal_eval(node.value).items():
                unit = f"models/{module.split('.')[2]}" if "." in module else f"model_executor/models/{module}"
                if "moe" in f"{name} {kind}".lower() or (module != "transformers" and _has_experts(unit, set())):
                    found.add(name)
    return found - DENSE


def _has_experts(unit: str, seen: set[str]) -> bool:
    seen.add(unit)
    return _builds_experts(unit) or any(_has_experts(each, seen) for each in _imported_by(unit) if each not in seen)


@cache
def _builds_experts(unit: str) -> bool:
    return bool(_BUILDS_EXPERTS.search(_source(unit)))


@cache
def _imported_by(unit: str) -> set[str]:
    return {
        f"models/{module}" if package == "vllm.models." else f"model_executor/models/{module}"
        for package, module, names in _IMPORT.findall(_source(unit))
        if module not in _COMMON and _MODEL_PART.search(names) and (package != "." or not unit.startswith("models/"))
    }


@cache
def _source(unit: str) -> str:
    """Of a module or a package in vLLM's own folder."""
    spec = importlib.util.find_spec("vllm")
    assert spec and spec.origin
    path = Path(spec.origin).parent / unit
    return "".join(file.read_text() for file in (*path.rglob("*.py"), path.with_suffix(".py")) if file.is_file())


def table() -> str:
    by_cause = defaultdict(list)
    names = {name for family in families() for name in (*family.classes, *family.refusals)}
    for name in sorted(names, key=lambda name: (name.lower(), name)):  # two differ only in case
        by_cause[verdict_on(name).cause].append(f"`{name}`")
    rows = (
        f"| {f'Refused. {cause}.' if cause else '**Served**'} | {', '.join(names)} |\n"
        for cause, names in sorted(by_cause.items())
    )
    return "".join(["| Result | Classes |\n|---|---|\n", *rows])


def with_table(page: str) -> str:
    return f"{page[: page.index(START)]}{START}\n{table()}\n{page[page.index(END) :]}"


if __name__ == "__main__":
    DOC.write_text(with_table(DOC.read_text()))
