"""A scheduler for `--scheduler-cls` that lets a request choose how drafts are made, so that one server can time them.

Its `vllm_xargs` may say `"drafts": N`, with `"overlaps": 1` or without, and `"repeats": 0`. One that does not, leaves
the choice to Strata again.
"""

from vllm.v1.request import Request

from strata_vllm.engine.scheduler import AsyncStrataScheduler
from strata_vllm.spec.launch import Launch


class SwitchingScheduler(AsyncStrataScheduler):
    def add_request(self, request: Request) -> None:
        assert self.drafts is not None, "this server has no draft model"
        asked, lengths = request.sampling_params.extra_args or {}, self.drafts.lengths
        lengths.fixed = asked.get("drafts", Launch.of(self.vllm_config).draft_tokens)
        assert (lengths.fixed or 0) <= lengths.most, "serve with more --strata-draft-tokens"
        lengths.fixed_overlaps = bool(asked.get("overlaps"))
        self.drafts.follows_repeats = bool(asked.get("repeats", 1))
        super().add_request(request)
