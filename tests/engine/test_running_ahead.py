"""The steps that a first stage may run on a guess, over the pretended model, which checks every block."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from strata_vllm.drafting.guide import DraftGuide
from strata_vllm.spec.launch import KEY, Launch
from tests.support.pretended_model import BLOCK, FIRST_WORD, RING, Engine, next_token

MOST = 3


class GuessingEngine(Engine):
    """Every guess is wrong. So a step that may run on one first spoils all that such a run writes."""

    def __init__(self, **sizes):
        super().__init__(drafts=MOST, depth=3, **sizes)
        scheduler, config = self.scheduler, self.scheduler.vllm_config
        config.parallel_config.pipeline_parallel_size = scheduler.decode_stagger = 2
        launch = Launch.model_construct(draft_tokens=1, draft_min_p=0.0)
        drafted = {"num_speculative_tokens": MOST, "additional_config": {KEY: launch}}
        scheduler.follow(DraftGuide(SimpleNamespace(**vars(config) | drafted)))
        scheduler.drafts.lengths.fixed_overlaps = True
        self.counts, self._last_end = Counter(), 0

    def _compute(self, step, name):
        notes, running, num_tokens = step.strata_notes, self._running[name], step.num_scheduled_tokens[name]
        self.counts["ahead" if notes.state_saves else "waited" if notes.drafts.checks_guess else "plain"] += 1
        if notes.state_saves:
            assert len(step.num_scheduled_tokens) == 1
            self._run_and_undo(notes, running, range(self._last_end, self._last_end + num_tokens))
        self._last_end = running.num_computed + num_tokens
        return super()._compute(step, name)

    def _run_and_undo(self, notes, running, guessed):
        vram, saves = self.vram, notes.state_saves
        for _, block, saved in (copy for of_token in saves for copy in of_token):
            assert saved in vram and saved not in notes.spare_blocks
            vram[saved] = dict(vram[block])
        assert guessed.stop // BLOCK == (guessed.start - len(saves)) // BLOCK == running.column
        for offset, at in enumerate(guessed):
            vram[running.tables[0][at // BLOCK]][at % BLOCK] = vram[running.tables[3][0]][at % RING] = "wrong"
            vram |= {table[running.column + offset]: {} for table in running.tables[1:3]}
        for _, block, saved in (*saves[0], *saves[running.num_accepted - 1]):
            vram[block] = dict(vram[saved])


@pytest.mark.parametrize("seed", range(6))
def test_a_wrong_guess_spoils_nothing_through_turns_cancels_preemptions_and_failures(seed):
    rng = random.Random(seed)
    engine = GuessingEngine(blocks=rng.choice([45, 300]), slots=rng.choice([0, 100]))
    for _ in range(900):
        requests, chance = list(engine.requests.values()), rng.random()
        active = [request for request in requests if not request.is_finished()]
        if not active or chance < 0.015:
            history = list(requests[-1].all_token_ids) if requests and requests[-1].num_tokens < 150 else []
            added = rng.choices(range(FIRST_WORD, 300), k=rng.choice([1, 2, 20]))
            engine.add(history + added, rng.choice([7, 60]), stops=rng.random() < 0.5)
        elif chance < 0.025:
            engine.scheduler.finish_requests(active[0].request_id, active[0].status.FINISHED_ABORTED)
        elif chance < 0.035 and engine.scheduler.running:
            engine.scheduler._preempt_request(engine.scheduler.running.pop(), 0.0, drop_stale_output=True)
        elif chance < 0.04:
            engine.fails_next = True
        engine.step()
    engine.drain()

    for request in engine.requests.values():
        tokens = list(request.all_token_ids)
        assert all(tokens[at] == next_token(tokens[:at]) for at in range(request.num_prompt_tokens, len(tokens)))
    assert min(engine.counts[kind] for kind in ("ahead", "waited", "plain")) > 10
    assert any(cached % BLOCK for cached in engine.cached.values())
