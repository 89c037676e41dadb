"""How many tokens to draft: the number that gives most tokens a second, by what is being measured."""

from collections.abc import Sequence

from strata_placement.acceptance import Acceptance, Verdict
from strata_placement.step_costs import StepCosts

LEAST_GAIN = 0.02  # that is worth a switch
MOVES = 2  # memory that a trial takes has to be given back as well
TRIAL_STEPS, LEAST_PAUSE_STEPS = 10, 14
FIRST_BUDGET, LAST_BUDGET = 0.04, 0.01  # the share of time that trials may lose: it falls as they add up
AVOIDABLE_SHARE = 0.5  # of a draft's cost: a dropped one needs no experts, but keeps its row in the dense layers
FULL_WINDOW_PERIOD = 8  # one step in so many drops no doubtful draft, to learn how those fare


def batch_class(num_requests: int) -> int:
    """One for each of 1, 2, up to 4, up to 8 ... requests: graphs come in powers of two as well."""
    return (num_requests - 1).bit_length()


class DraftWindow:
    """Keeps to the best length for each size of batch, and now and then tries a neighbour for a few steps."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._acceptance = Acceptance(most)
        self._batches: dict[int, _Batch] = {}
        self._num_chosen = 0

    def choose(self, num_requests: int, most: int) -> int:
        self._num_chosen += 1
        return self._batch(num_requests).choose(self._acceptance.tokens_per_step()[: most + 1])

    def least_confidence(self, num_requests: int, length: int) -> float:
        """Drafts below this are accepted too rarely to pay for their experts."""
        if not length or self._num_chosen % FULL_WINDOW_PERIOD == 0:
            return 0.0
        costs = self._batch(num_requests).costs.relative()
        draft_cost = AVOIDABLE_SHARE * (costs[length] - costs[0]) / length
        return self._acceptance.confidence_for(draft_cost * self._acceptance.tokens_per_step()[length] / costs[length])

    def observe(self, verdicts: Sequence[Verdict], seconds: float | None) -> None:
        """`seconds` is the step's time, if it and the one before did nothing but decode."""
        self._acceptance.observe(verdicts)
        batch = self._batch(len(verdicts))
        if seconds is None or len({verdict.length for verdict in verdicts}) != 1:
            batch.interrupt()
        else:
            batch.observe(len(verdicts), verdicts[0].length, seconds, self._acceptance.tokens_per_step())

    def _batch(self, num_requests: int) -> "_Batch":
        size = batch_class(num_requests)
        if size not in self._batches:
            # The more requests there are, the less of a step is shared, and the more a draft adds.
            self._batches[size] = _Batch(StepCosts(self._most, guessed_slope=min(0.35 + 0.08 * size, 0.7)))
        return self._batches[size]


class _Batch:
    """Steps are observed a few steps after they were chosen, so `observe` goes by the length that it is told."""

    def __init__(self, costs: StepCosts) -> None:
        self.costs = costs
        self._length: int | None = None
        self._trial: list[int] = []
        self._num_trials = 0
        self._settled_steps, self._lost_steps = 0, 0.0
        self._last_shape = (0, 0)

    def choose(self, tokens: list[float]) -> int:
        if self._trial:
            return min(self._trial.pop(), len(tokens) - 1)
        rates = [count / cost for count, cost in zip(tokens, self.costs.relative(), strict=False)]
        best, budget = rates.index(max(rates)), max(LAST_BUDGET, FIRST_BUDGET / (1 + self._num_trials))
        if self._length is None or self._length >= len(rates) or rates[best] > (1 + LEAST_GAIN) * rates[self._length]:
            self._length, self._settled_steps, self._lost_steps = best, 0, 0.0
        elif self._settled_steps >= max(LEAST_PAUSE_STEPS, self._lost_steps / budget):
            self._num_trials += 1
            if neighbours := [each for each in (self._length - 1, self._length + 1) if 0 <= each < len(rates)]:
                self._trial = [neighbours[self._num_trials % 2 - 1]] * TRIAL_STEPS  # first down, which moves no memory
            self._settled_steps, self._lost_steps = 0, 0.0
        return self._length

    def observe(self, num_requests: int, length: int, seconds: float, tokens: list[float]) -> None:
        (last_requests, last_length), self._last_shape = self._last_shape, (num_requests, length)
        if num_requests != last_requests:
            self.costs.forget_pace()
        elif self._length is None:
            return
        elif length != last_length:  # it inherits the other length's experts, and may wait for memory to move
            self._lost_steps += MOVES * max(0.0, self.costs.slowness(length, seconds) - 1.5)
        elif length == self._length:
            self.costs.observe_usual(length, seconds)
            self._settled_steps += 1
        else:
            self.costs.observe_trial(length, seconds)
            costs = self.costs.relative()
            self._lost_steps += max(0.0, costs[length] / costs[self._length] - tokens[length] / tokens[self._length])

    def interrupt(self) -> None:
        self._last_shape = (0, 0)
