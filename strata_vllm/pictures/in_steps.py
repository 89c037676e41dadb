"""Puts pictures into the steps that have their tokens. Every other step runs as if the model read only text."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.v1.core.sched.output import SchedulerOutput

from strata_patches.replace import swapped
from strata_vllm.formats.file_watch import FileWatch
from strata_vllm.models.common.tower import Tower
from strata_vllm.pictures.tower import TowerRunner

Borrowing = Callable[[int], AbstractContextManager[Any]]  # so many bytes of VRAM


@dataclass
class _Picture:
    digest: str
    tokens: range  # in its prompt
    pixels: torch.Tensor
    rows: torch.Tensor | None = None  # of the tower, in RAM, until the prompt has passed them


class _Part(NamedTuple):
    request: str
    picture: _Picture
    tokens: range  # that the step has of it
    step_start: int  # the request's first token in the step


class PicturesInSteps:
    """Of the first stage. It follows the steps itself: vLLM's account of encoded pictures knows of none that failed."""

    def __init__(self, tower: Tower, runner: Any) -> None:
        self._tower, self._runner, self._watch = tower, runner, FileWatch(tower.paths)
        self._compute = TowerRunner(tower, runner.device, runner.model_config.dtype)
        self._ahead: dict[str, list[_Picture]] = {}  # by request
        self.are_in_step = False  # it then has no graph, since those look every token's embedding up

    def forget_ended(self, step: SchedulerOutput) -> None:
        """A request that was preempted comes back as a new one."""
        for name in (*step.finished_req_ids, *(step.preempted_req_ids or ())) if self._ahead else ():
            self._ahead.pop(name, None)

    def follow(self, step: SchedulerOutput) -> list[_Part]:
        self.forget_ended(step)
        for new in step.scheduled_new_reqs:
            if pictures := list(_not_yet_computed(new.mm_features, new.num_computed_tokens)):
                self._ahead[new.req_id] = pictures
        return list(self._parts(step)) if self._ahead else []

    @contextmanager
    def placed(self, parts: list[_Part], borrowing: Borrowing) -> Iterator[None]:
        """Around the step that `follow` found them in."""
        self._encode([each.picture for each in parts if each.picture.rows is None], borrowing)
        state = self._runner.model_state
        stock = state.prepare_inputs

        def prepare_inputs(batch: Any, *args: Any) -> dict[str, Any]:
            return stock(batch, *args) | {"inputs_embeds": self._embed(batch, parts)}

        self.are_in_step = True
        try:
            with swapped(state, "prepare_inputs", prepare_inputs):
                yield
        finally:
            self.are_in_step = False

    def _parts(self, step: SchedulerOutput) -> Iterator[_Part]:
        cached = step.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        starts |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        for name in [name for name in self._ahead if name in starts]:
            start, end = starts[name], starts[name] + step.num_scheduled_tokens[name]
            for picture in self._ahead[name]:
                if tokens := range(max(start, picture.tokens.start), min(end, picture.tokens.stop)):
                    yield _Part(name, picture, tokens, start)
            self._ahead[name] = [picture for picture in self._ahead[name] if picture.tokens.stop > end]
            if not self._ahead[name]:
                del self._ahead[name]

    def _encode(self, pictures: list[_Picture], borrowing: Borrowing) -> None:
        if not pictures:
            return
        passes = _in_passes(list({each.digest: each for each in pictures}.values()), self._tower.most_tokens)
        rows = dict[str, torch.Tensor]()
        with borrowing(self._tower.shape.loan(max(map(_num_tokens, passes)))):
            for together in passes:
                computed = self._compute.run([each.pixels for each in together])
                rows |= {each.digest: own for each, own in zip(together, computed, strict=True)}
        self._watch.check()
        for picture in pictures:
            picture.rows = rows[picture.digest]

    def _embed(self, batch: Any, parts: list[_Part]) -> torch.Tensor:
        embeddings = self._runner.get_model().embed_input_ids(batch.input_ids)
        for request, picture, tokens, step_start in parts:
            assert picture.rows is not None
            place = int(batch.query_start_loc_np[batch.req_ids.index(request)]) + tokens.start - step_start
            embeddings[place : place + len(tokens)] = picture.rows[tokens.start - picture.tokens.start :][: len(tokens)]
        return embeddings


def _not_yet_computed(features: list[Any], num_computed: int) -> Iterator[_Picture]:
    for feature in features:
        tokens = range(feature.mm_position.offset, feature.mm_position.offset + feature.mm_position.length)
        if tokens.stop > num_computed:
            yield _Picture(feature.identifier, tokens, feature.data["pixels"].data)


def _in_passes(pictures: list[_Picture], most_tokens: int) -> list[list[_Picture]]:
    """Each pass reads the weights again, so small pictures share one."""
    passes: list[list[_Picture]] = []
    for picture in pictures:
        if not passes or _num_tokens([*passes[-1], picture]) > most_tokens:
            passes.append([])
        passes[-1].append(picture)
    return passes


def _num_tokens(pictures: list[_Picture]) -> int:
    return sum(len(each.tokens) for each in pictures)
