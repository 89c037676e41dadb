"""All that the rest of Strata may know of a model."""

from dataclasses import dataclass
from typing import NamedTuple

from strata_kernels.experts.gating import Activation
from strata_placement.model import Model


class Parsers(NamedTuple):
    """vLLM's, for where the chat template does not settle them."""

    tools: str = ""
    reasoning: tuple[str, str] | None = None  # with the mark of a template that needs it
    efforts: tuple[tuple[str, str], ...] = ()  # those that the model lacks, each with the nearest that it has
    must_be_told_of_thinking: bool = False  # they take it to be on where the template takes it to be off


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Model):
    """Its sizes are the planner's. Its family fills in what only some models have."""

    parsers: Parsers
    activations: tuple[Activation, ...]  # of each layer's experts, and last of a draft's
    has_latent_attention: bool = False  # vLLM's, over the whole context
    sparse_attention_group: int | None = None  # the tokens that sparse attention picks at a time
