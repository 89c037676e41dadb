"""A scheduler for `--scheduler-cls` that lets a request dictate its reply, so that decode can score a given text.

The request says `"vllm_xargs": {"reply": IDS}`, and the server needs `--enable-trace-replay`.
"""

from vllm.v1.request import Request

from strata_vllm.engine.scheduler import AsyncStrataScheduler


class ForcingScheduler(AsyncStrataScheduler):
    def add_request(self, request: Request) -> None:
        request.sampling_params.trace_decode_token_ids = (request.sampling_params.extra_args or {}).get("reply")
        super().add_request(request)
