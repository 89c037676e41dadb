from types import SimpleNamespace

import pytest

from strata_kernels.matmul.spans import span_of
from strata_placement.acceptance import Verdict
from strata_vllm.drafting import lengths
from strata_vllm.drafting.guide import DraftGuide

MOST, PASSAGE = 3, list(range(40))
STOPS = SimpleNamespace(eos_token_id=7, stop_token_ids=[9, 1 << 70])
CONFIG = SimpleNamespace(
    num_speculative_tokens=MOST,
    model_config=SimpleNamespace(get_vocab_size=lambda: 248_320),
    compilation_config=SimpleNamespace(max_cudagraph_capture_size=768, max_decode_cudagraph_capture_tokens=64),
    parallel_config=SimpleNamespace(pipeline_parallel_size=1),
)


class Engine:
    """Its steps check the drafts of the step before, on a clock of its own."""

    def __init__(self):
        self.guide, self.now, self.length = DraftGuide(CONFIG), 0.0, 0

    def step(self, is_right=False, **texts):
        """Returns the notes of a step for these requests."""
        requests = {
            name: SimpleNamespace(request_id=name, all_token_ids=tokens, is_prefill_chunk=False, sampling_params=STOPS)
            for name, tokens in texts.items()
        }
        self.guide.before(list(requests.values()))
        checked, self.length = self.length, self.guide.lengths[len(texts)]
        step = SimpleNamespace(num_scheduled_tokens=dict.fromkeys(texts, 1), num_spec_tokens_to_schedule=self.length)
        notes = self.guide.notes(step, requests)
        self.now += 1 + 0.4 * checked
        verdicts = [Verdict(checked, (1.0,) * checked, checked * is_right)] * len(texts)
        self.guide.lengths.observe(step, verdicts, notes.checks_repeats)
        return notes


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(lengths.Launch, "of", lambda _: SimpleNamespace(draft_tokens=None, draft_min_p=0.0))
    engine = Engine()
    monkeypatch.setattr(lengths, "time", SimpleNamespace(monotonic=lambda: engine.now))
    return engine


def test_a_repeat_gets_the_longest_window_and_leaves_the_blocks_record_alone(engine):
    for _ in range(60):
        engine.step(a=PASSAGE)
    assert engine.length <= 1

    for _ in range(30):
        assert engine.step(is_right=True, b=PASSAGE * 2).distances == {"b": 40} and engine.length == MOST

    engine.step(a=PASSAGE)
    assert engine.length <= 1


def test_the_step_after_a_repeat_still_checks_its_drafts(engine):
    texts = PASSAGE * 2, [*PASSAGE * 2, 99], [*PASSAGE * 2, 99, 98]

    notes = [engine.step(a=text) for text in texts]

    assert [(bool(each.distances), each.checks_repeats) for each in notes] == [(1, 0), (0, 1), (0, 0)]


def test_a_batch_copies_only_if_all_repeat_and_scores_every_language_in_it(engine):
    notes = engine.step(a=PASSAGE * 2, b=[150_000], c=[200_000])

    assert not notes.distances
    assert [notes.spans >> span_of(token) & 1 for token in (150_000, 175_000, 200_000)] == [1, 0, 1]
    assert engine.step(a=PASSAGE * 2, d=PASSAGE[:20] * 2).distances == {"a": 40, "d": 20}


def test_stop_tokens_outside_the_vocabulary_never_reach_the_card(engine):
    assert engine.step(a=PASSAGE).stop_tokens == {7, 9}
