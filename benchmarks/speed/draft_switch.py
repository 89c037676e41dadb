"""A scheduler for `--scheduler-cls` that lets a request fix the number of drafts, so that one server can time them all.

The request says `"vllm_xargs": {"drafts": N}`. One that does not, leaves the choice to Strata again.
"""

from vllm.v1.request import Request

from strata_vllm.engine.scheduler import AsyncStrataScheduler


class SwitchingScheduler(AsyncStrataScheduler):
    def add_request(self, request: Request) -> None:
        assert self.draft_lengths is not None, "this server has no draft model"
        self.draft_lengths.fixed = (request.sampling_params.extra_args or {}).get("drafts")
        assert (self.draft_lengths.fixed or 0) <= self.draft_lengths.most, "serve with more --strata-draft-tokens"
        super().add_request(request)
