"""Make a seed give one text, however many drafts are made.

vLLM accepts a draft with one random number and draws a token with others, so the text depends on where the drafts fell.
Here every row draws the token that it would draw with no drafts, and a draft stands if it is that token. For a draft
that is a single guess, the chance of that is the model's own for the token, just as under vLLM's rule.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from strata_patches.replace import replace

Verified = tuple[torch.Tensor, torch.Tensor]
_OTHER_RULES = ("use_block_verification", "fly_window_size", "watermarking")  # which a user must ask for


def apply(accept_drafts: Callable[[torch.Tensor, torch.Tensor, torch.Tensor, int], Verified]) -> None:
    @replace(rejection_sampler, "rejection_sample", expects=("draft_logits_cache", "seed", "use_fp64", *_OTHER_RULES))
    def verify(stock: Callable[..., Verified], *args: Any, **rules: Any) -> Verified:
        logits, draft_logits, inputs, first_rows, positions, _, slots, _, temperatures, seeds, most, made_up_rates = (
            args
        )
        has_other_rule = rules["use_block_verification"] or rules["fly_window_size"] or "watermarking" in rules
        if has_other_rule or draft_logits is not None or made_up_rates is not None:
            return stock(*args, **rules)
        drawn = gumbel_sample(
            logits,
            slots,
            temperatures,
            seeds,
            positions,
            apply_temperature=False,  # the logits have it already
            is_drafting=False,
            use_fp64=rules["use_fp64"],
        )
        return accept_drafts(drawn, inputs, first_rows, most)
