"""How many tokens to draft, and whether to overlap: what gives most tokens a second, by what is being measured."""

from collections.abc import Mapping, Sequence

from strata_placement.acceptance import Acceptance, Verdict
from strata_placement.overlap import Overlap, longest_overlapped
from strata_placement.step_costs import StepCosts, Window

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
    """Keeps to the best window for each size of batch, and now and then tries a neighbour for a few steps."""

    def __init__(self, most: int, are_copied: bool = False) -> None:
        """Drafts that `are_copied` nearly all stand, so for them only the longest window of each kind is tried."""
        self._most, self._are_copied = most, are_copied
        self._acceptance, self._overlap = Acceptance(most), Overlap(are_copied)
        self._batches: dict[int, _Batch] = {}
        self._num_chosen = 0

    def choose(self, num_requests: int, most: int, may_overlap: bool = False) -> Window:
        self._num_chosen += 1
        tokens = self._tokens(most, may_overlap)
        if self._are_copied:
            longest = Window(most), Window(longest_overlapped(most), True)
            tokens = {window: count for window, count in tokens.items() if window in longest}
        return self._batch(num_requests).choose(tokens)

    def least_confidence(self, num_requests: int, length: int) -> float:
        """Drafts below this are accepted too rarely to pay for their experts."""
        if not length or self._num_chosen % FULL_WINDOW_PERIOD == 0:
            return 0.0
        least, whole = map(self._batch(num_requests).costs.cost, (Window(0), Window(length)))
        draft_cost = AVOIDABLE_SHARE * (whole - least) / length
        return self._acceptance.confidence_for(draft_cost * self._acceptance.tokens_per_step()[length] / whole)

    def observe(self, verdicts: Sequence[Verdict], seconds: float | None, has_held: bool | None = None) -> None:
        """`seconds` is the step's time, if it and the one before did nothing but decode. `has_held` is the fate of
        its guess, if it overlapped."""
        chains = verdicts
        if len(verdicts) == 1:
            chains, seconds = self._overlap.observe(verdicts[0], has_held, seconds)
        self._acceptance.observe([each._replace(length=min(each.length, self._most)) for each in chains])
        batch, window = self._batch(len(verdicts)), Window(verdicts[0].length, has_held is not None)
        if seconds is None or len({verdict.length for verdict in verdicts}) != 1:
            batch.interrupt()
        else:
            tokens = self._tokens(self._most, window.overlaps or batch.costs.knows_overlap)
            batch.observe(len(verdicts), window, seconds, tokens)

    def _tokens(self, most: int, with_overlap: bool) -> dict[Window, float]:
        """That each window gives for its cost."""
        tokens = self._acceptance.tokens_per_step()
        overlapped = range(1, longest_overlapped(most) + 1) if with_overlap else ()
        by_window = {Window(length): count for length, count in enumerate(tokens[: most + 1])}
        return by_window | {Window(length, True): self._overlap.tokens(length, tokens) for length in overlapped}

    def _batch(self, num_requests: int) -> "_Batch":
        size = batch_class(num_requests)
        if size not in self._batches:
            # The more requests there are, the less of a step is shared, and the more a draft adds.
            self._batches[size] = _Batch(StepCosts(guessed_slope=min(0.35 + 0.08 * size, 0.7)))
        return self._batches[size]


class _Batch:
    """Steps are observed a few steps after they were chosen, so `observe` goes by the window that it is told."""

    def __init__(self, costs: StepCosts) -> None:
        self.costs = costs
        self._usual: Window | None = None
        self._trial: list[Window] = []
        self._num_trials = 0
        self._settled_steps, self._lost_steps = 0, 0.0
        self._last_shape = (0, Window(0))

    def choose(self, tokens: Mapping[Window, float]) -> Window:
        if self._trial:
            tried = self._trial.pop()
            return tried if tried in tokens else min(tokens, key=lambda window: abs(window.length - tried.length))
        rates = {window: count / self.costs.cost(window) for window, count in tokens.items()}
        # Whether overlapping pays at all depends on the machine, so it is never taken on trust.
        proven = (window for window in rates if self.costs.knows_overlap or not window.overlaps)
        best, budget = max(proven, key=rates.__getitem__), max(LAST_BUDGET, FIRST_BUDGET / (1 + self._num_trials))
        if self._usual is None or self._usual not in rates or rates[best] > (1 + LEAST_GAIN) * rates[self._usual]:
            self._usual, self._settled_steps, self._lost_steps = best, 0, 0.0
        elif self._settled_steps >= max(LEAST_PAUSE_STEPS, self._lost_steps / budget):
            if neighbours := _neighbours(self._usual, rates):
                self._trial = [neighbours[self._num_trials % len(neighbours)]] * TRIAL_STEPS
            self._num_trials += 1
            self._settled_steps, self._lost_steps = 0, 0.0
        return self._usual

    def observe(self, num_requests: int, window: Window, seconds: float, tokens: Mapping[Window, float]) -> None:
        (last_requests, last_window), self._last_shape = self._last_shape, (num_requests, window)
        if num_requests != last_requests:
            self.costs.forget_pace()
        elif (usual := self._usual) is None:
            return
        elif window != last_window:  # it inherits the other window's experts, and may wait for memory to move
            self._lost_steps += MOVES * max(0.0, self.costs.slowness(window, seconds) - 1.5)
        elif window == usual:
            self.costs.observe_usual(window, seconds)
            self._settled_steps += 1
        else:
            self.costs.observe_trial(window, seconds)
            cost = self.costs.cost
            self._lost_steps += max(0.0, cost(window) / cost(usual) - tokens[window] / tokens[usual])

    def interrupt(self) -> None:
        self._last_shape = (0, Window(0))


def _neighbours(usual: Window, rates: Mapping[Window, float]) -> list[Window]:
    """The best of the other kind, if there is one. Then down, which moves no memory, and up."""
    others = sorted((window for window in rates if window.overlaps != usual.overlaps), key=rates.__getitem__)
    beside = (usual._replace(length=usual.length + step) for step in (-1, 1))
    return [*others[-1:], *(window for window in beside if window in rates)]
