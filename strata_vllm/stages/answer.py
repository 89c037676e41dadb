"""What the last stage has made of a step, in one buffer that a channel can carry."""

from collections.abc import Sequence

import torch

from strata_kernels.drafts.repeats import DROPPED
from strata_vllm.stages.channel import room_for, views_like


class Answer:
    """A row for each request. A lone request's *chain* is the tokens that it sampled, and then its next drafts."""

    def __init__(self, max_requests: int, most_drafts: int, device: torch.device) -> None:
        counts = torch.empty(max_requests, dtype=torch.int32, device="meta")
        tokens = torch.empty(max_requests, 1 + most_drafts, dtype=torch.int64, device="meta")
        parts = [tokens, tokens[:, 1:], counts, counts]
        self.bytes = torch.zeros(room_for(parts), dtype=torch.uint8, device=device)
        self.tokens, self.drafts, self.num_sampled, self.num_rejected = views_like(self.bytes, parts)

    def foresee(self, chain: Sequence[int]) -> None:
        """Be the answer to a window whose drafts all stand, with as many again to follow. On the host only."""
        length, tokens, drafts = len(chain) // 2, self.tokens.numpy(), self.drafts.numpy()
        tokens[0, : length + 1], drafts[0, :length], drafts[0, length:] = (
            chain[: length + 1],
            chain[length + 1 :],
            DROPPED,
        )
        self.num_sampled[0], self.num_rejected[0] = length + 1, 0

    def chain(self, num_drafts: int) -> list[int]:
        return [*self.tokens[0, : int(self.num_sampled[0])].tolist(), *self.drafts[0, :num_drafts].tolist()]
