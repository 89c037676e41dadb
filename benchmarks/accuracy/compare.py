"""Decides whether two engines' logprobs differ by more than their arithmetic explains."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.accuracy.cases import TOP
from benchmarks.harness.endpoint import Logprobs

# benchmarks/references/README.md has the measurements behind both.
SPREAD_LIMIT = 0.022
WORST_LIMIT = 0.25


@dataclass(frozen=True)
class Comparison:
    positions: int
    wrong_winners: int
    # The sharp figure: RMS difference of the runner-ups, less each position's mean difference. Rounding the winner's
    # logit to bf16 shifts a position's logprobs together, by as much as a missing layer of experts scatters them.
    spread: float
    # The largest plain difference, for what `spread` cannot see: a common shift, or a single bad position.
    worst: float

    @property
    def passed(self) -> bool:
        return not self.wrong_winners and self.spread <= SPREAD_LIMIT and self.worst <= WORST_LIMIT


def compare(ours: Sequence[Logprobs], reference: Sequence[Logprobs]) -> Comparison:
    if len(ours) != len(reference):
        raise ValueError(f"there are {len(ours)} positions, and the reference has {len(reference)}")
    wrong_winners, variances, worst = 0, [], 0.0
    for mine, theirs in zip(ours, reference, strict=True):
        if len(mine) < TOP or not all(map(math.isfinite, mine.values())):
            raise ValueError(f"expected {TOP} finite logprobs, not {mine}")
        my_top, their_top = _top(mine), _top(theirs)
        wrong_winners += my_top[0] != their_top[0]
        # A token beyond the reference's list is at most as likely there as the list's last.
        floor = min(theirs.values())
        by_token = [mine[token] - theirs.get(token, floor) for token in my_top]
        by_rank = [mine[a] - theirs[b] for a, b in zip(my_top, their_top, strict=True)]  # shows a token we lost
        variances.append(statistics.variance(by_token[1:]))
        worst = max(worst, *map(abs, by_token + by_rank))
    return Comparison(len(ours), wrong_winners, math.sqrt(statistics.fmean(variances)), worst)


def _top(logprobs: Logprobs) -> list[int]:
    return sorted(logprobs, key=logprobs.__getitem__, reverse=True)[:TOP]
