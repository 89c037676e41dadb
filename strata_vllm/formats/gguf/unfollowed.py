"""Keys that change llama.cpp's answers, in ways that vLLM's model classes and sampler cannot."""

from collections.abc import Mapping
from typing import Any

from strata_vllm.formats.gguf.metadata import Metadata

# Key: the values that change nothing, and what Strata does instead.
Rules = Mapping[str, tuple[tuple[Any, ...], str]]

_GENERATES = "serves only models that generate text"
_OF_THE_ARCHITECTURE: Rules = {
    "attention.causal": ((True,), _GENERATES),
    "pooling_type": ((0,), _GENERATES),
    "classifier.output_labels": (([],), _GENERATES),
    "decision.labels": (([],), _GENERATES),
    "classifier_free_guidance": ((False,), "has no classifier-free guidance"),
    "expert_group_count": ((0, 1), "routes this architecture among all of a layer's experts, not by groups"),
}
_OF_THE_FILE: Rules = {
    "tokenizer.ggml.suppress_tokens": (([],), "cannot bar tokens from every reply"),
    "tokenizer.ggml.metaspace.prepend_scheme": (("never",), "puts nothing before a text"),
    "general.sampling.mirostat": ((0,), "has no such sampler"),
    "general.sampling.xtc_probability": ((0,), "has no such sampler"),
    "general.sampling.sequence": (("",), "runs its samplers in vLLM's order"),
}


def refuse_unfollowed(metadata: Metadata, architecture: str, own: Rules) -> None:
    for keys, rules in ((metadata.under(architecture), {**_OF_THE_ARCHITECTURE, **own}), (metadata, _OF_THE_FILE)):
        for key, (harmless, instead) in rules.items():
            if key in keys and keys.values[keys.prefix + key] not in harmless:
                raise keys.unsupported(key, instead)
