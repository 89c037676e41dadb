"""Which of vLLM's classes are served from safetensors. Any that no family lists is refused."""

import os
from typing import NamedTuple

from strata_vllm.errors import StrataError
from strata_vllm.formats.hf_config import Config
from strata_vllm.formats.quoting import quote
from strata_vllm.models.common.family import Family, GgufFamily, families

TRY_ANYWAY = "STRATA_ALLOW_UNCHECKED"
UNCHECKED = "Its answers under Strata have not been checked against transformers'"


class Verdict(NamedTuple):
    family: Family | None  # that lists the class as served
    cause: str = ""  # or else why it is refused


def verdict_on(name: str) -> Verdict:
    if family := next((each for each in families() if name in each.classes), None):
        return Verdict(family)
    return Verdict(None, next((each.refusals[name] for each in families() if name in each.refusals), UNCHECKED))


def class_of(outer: Config) -> str | None:
    """vLLM takes the first."""
    names = outer.get("architectures")
    return names[0] if isinstance(names, list) and names and isinstance(names[0], str) else None


def is_listed(name: str | None) -> bool:
    return any(name in each.classes or name in each.refusals for each in families())


def require_served(name: str | None, claimant: Family | None, place: object) -> Family:
    """`claimant` is the family of the config's model type, if it has one."""
    if name is None:
        raise StrataError(f"{place} names no class under `architectures` in config.json. Add the model's class there.")
    family, cause = verdict_on(name)
    if family or (cause == UNCHECKED and os.environ.get(TRY_ANYWAY) == "1"):
        return family or claimant or Family()
    fix = "Serve it without --plugin strata, or choose a class that docs/models.md lists as served."
    if isinstance(claimant, GgufFamily) and name in claimant.refusals:
        fix = "Use a GGUF quant of it."
    elif cause == UNCHECKED:
        fix += f" To try it all the same, set {TRY_ANYWAY}=1."
    raise StrataError(
        f"{place} is of the class {quote(name)}, which Strata does not serve from safetensors. {cause}. {fix}"
    )
