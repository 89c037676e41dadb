"""vLLM's scheduler and a memory manager, with no model between them. A request's state is twice the reserve."""

import itertools
import pickle
import random
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from vllm.config import CacheConfig, DeviceConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from strata_placement.sizes import GIB, MIB
from strata_vllm.engine import retention, sharing
from strata_vllm.engine.messages import StepNotes, StepOutput, added_blocks
from strata_vllm.errors import StrataError
from strata_vllm.launch.scheduling import choose_scheduler
from tests.support.managed_card import make_card
from tests.support.tiny_models import tiny_model

BLOCK_TOKENS, CONTEXT, RESERVE, TIGHT = 1024, 32768, 24 * MIB, 480 * MIB
STATE = MambaManager.layer_config(
    MambaSpec(block_size=CONTEXT, shapes=((1,),), dtypes=(torch.float32,)), num_speculative_blocks=3
)
ATTENTION = FullAttentionManager.layer_config(
    AttentionSpec(block_size=BLOCK_TOKENS, num_kv_heads=1, head_size=1, dtype=torch.float16)
)


@pytest.fixture(scope="module")
def model_config():
    overrides = {"max_position_embeddings": CONTEXT}
    return ModelConfig(str(tiny_model("granitemoe").folder), skip_tokenizer_init=True, hf_overrides=overrides)


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    """A busy server lets go of idle blocks by the clock, and that changes its chunks."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(retention, "time", SimpleNamespace(monotonic=lambda: 0.0))
    monkeypatch.setattr(sharing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def told_headroom(memory, is_told):
    """A scheduler that is not told of the blocks' cost has only the chunk to go by."""
    return [memory.headroom if is_told else memory.headroom._replace(num_bytes=1 << 60)]


def make_engine(model_config, capacity, is_told=True, others_bytes=0, own=None):
    rig = make_card(capacity=capacity, reserve=RESERVE)
    memory, rig.card.others_bytes = rig.memory, others_bytes
    memory.open()
    config = VllmConfig(
        model_config=model_config,
        device_config=DeviceConfig("cpu"),
        cache_config=CacheConfig(block_size=BLOCK_TOKENS, enable_prefix_caching=False),
        scheduler_config=SchedulerConfig(
            max_model_len=CONTEXT, is_encoder_decoder=False, max_num_batched_tokens=CONTEXT, max_num_seqs=16
        ),
    )
    config.cache_config.num_gpu_blocks = 100
    config.scheduler_config.async_scheduling, config.scheduler_config.scheduler_cls = True, own
    choose_scheduler(config.scheduler_config)
    create = pickle.loads(pickle.dumps(config.scheduler_config)).get_scheduler_cls()  # as in a spawned engine
    groups = [KVCacheGroup.from_layers({str(i): layer}) for i, layer in enumerate([ATTENTION] + [STATE] * 4)]
    scheduler = create(config, KVCacheConfig(100, [], groups), StructuredOutputManager(config), CONTEXT)
    scheduler.meet_workers(lambda asked: [told_headroom(memory, is_told) if asked == "headroom" else []], wake=None)
    return SimpleNamespace(scheduler=scheduler, memory=memory, card=rig.card, is_told=is_told)


def serve(engine, arrivals, upstream=(), reply=6, on_answer=lambda step: None):
    """`arrivals` has the prompts' lengths for each step. Returns the tokens of each request in each step."""
    scheduler, memory, arrivals = engine.scheduler, engine.memory, deque(arrivals)
    steps, in_flight = [], deque()
    while arrivals or scheduler.has_unfinished_requests():
        for number, length in enumerate(arrivals.popleft() if arrivals else ()):
            scheduler.add_request(
                Request(f"{len(steps)}-{number}", [5] * length, SamplingParams(max_tokens=reply), None)
            )
        step = scheduler.schedule()
        if (kept := StepNotes.of(step).kept_blocks) is not None:
            memory.kv.keep_only(kept)
        memory.kv.use(added_blocks(step))
        names, num_tokens = list(step.num_scheduled_tokens), step.total_num_scheduled_tokens
        memory.prepare(num_tokens, num_tokens > len(names), 0, StepNotes.of(step).keeps_loan)
        sampled = [[] if scheduler.requests[name].is_prefill_chunk else [5] for name in names]
        headroom = [*upstream, *told_headroom(memory, engine.is_told)]
        in_flight.append((step, StepOutput(names, sampled_token_ids=sampled, headroom=headroom)))
        if len(in_flight) > 1:  # as in the engine, a step is scheduled before the last has answered
            on_answer(in_flight[0][0])
            scheduler.update_from_output(*in_flight.popleft())
        steps.append(list(step.num_scheduled_tokens.values()))
    for each in in_flight:
        scheduler.update_from_output(*each)
    return steps


@pytest.mark.parametrize(
    "arrivals",
    [[[20000]], [[1300] * 6], [[100], [100], [], [8192]]],
    ids=["a long first prompt", "a burst", "a long prompt beside replies"],
)
def test_steps_leave_room_for_the_blocks_that_they_add(model_config, arrivals):
    with pytest.raises(torch.OutOfMemoryError):
        serve(make_engine(model_config, TIGHT, is_told=False), arrivals)

    steps = serve(make_engine(model_config, TIGHT), arrivals)

    assert sum(map(sum, steps)) >= sum(map(sum, arrivals))
    assert max(map(sum, steps)) > 2048


def test_no_step_of_mixed_requests_is_refused(model_config):
    generator, engine = random.Random(0), make_engine(model_config, TIGHT)
    arrivals = [generator.choices([50, 700, 3000, 9000, 25000], k=generator.choice([0, 0, 1, 3])) for _ in range(24)]

    steps = serve(engine, arrivals)

    assert sum(map(sum, steps)) >= sum(map(sum, arrivals))


def test_a_card_with_room_keeps_its_steps(model_config):
    arrivals = [[256] * 4, [], [8192]]
    told, untold = (serve(make_engine(model_config, 2 * GIB, is_told), arrivals) for is_told in (True, False))

    assert told == untold and told[0] == [256] * 4


def test_the_chunk_grows_once_a_program_that_was_there_at_the_start_has_gone(model_config):
    engine = make_engine(model_config, 2 * GIB, others_bytes=2 * GIB - TIGHT)
    crowded = serve(engine, [[20000]])[0]
    engine.card.others_bytes = 0

    serve(engine, [[100]])

    assert sum(crowded) < 10000 and serve(engine, [[20000]])[0] == [20000]


def test_steps_follow_the_memory_of_an_earlier_stage(model_config):
    engine = make_engine(model_config, 2 * GIB)
    roomy = engine.memory.headroom

    def first_step(num_bytes):
        return serve(engine, [[100], [], [], [8192]], [roomy._replace(num_bytes=num_bytes)])[3][-1]

    assert first_step(192 * MIB) < 4096 and first_step(roomy.num_bytes) == 8192


def test_a_prompt_that_fits_in_all_the_slots_is_not_cut_to_spare_a_quarter_of_them(model_config):
    engine = make_engine(model_config, GIB)
    chunk = engine.memory.chunk
    assert 8192 < chunk < 28000

    assert serve(engine, [[chunk + 1000]])[0] == [chunk + 1000]
    assert engine.memory.gauge.lowest_free >= RESERVE
    assert serve(make_engine(model_config, GIB), [[32000]])[0] == [chunk]


def test_a_long_prompt_and_a_reply_take_turns_and_the_loan_stays(model_config, stopped_clock):
    engine, loans = make_engine(model_config, 2 * GIB), []

    def pass_time(step):
        stopped_clock.now += max(1 / 100, step.total_num_scheduled_tokens / 8192)
        loans.append(engine.memory.lent_tokens)

    steps = serve(engine, [[100], [], [32000]], reply=200, on_answer=pass_time)

    chunks = [at for at, step in enumerate(steps) if sum(step) > 100]
    assert [sum(steps[at]) for at in chunks] == [8192, 8192, 8192, 7428]
    assert all(20 <= after - before <= 23 for before, after in itertools.pairwise(chunks))  # a fifth of a second
    assert all(step[0] == 1 for step in steps[1:200])
    assert set(loans[chunks[0] : chunks[-1]]) == {8192} and loans[-1] == 0
    assert serve(engine, [[32000]])[0] == [32000]


class Counting:
    num_steps = 0

    def schedule(self, *args, **kwargs):
        self.num_steps += 1
        return super().schedule(*args, **kwargs)


class CountingScheduler(Counting, Scheduler):
    pass


class CountingAsyncScheduler(Counting, AsyncScheduler):
    pass


@pytest.mark.parametrize("own", [CountingScheduler, f"{__name__}.CountingAsyncScheduler"])
def test_a_users_own_scheduler_runs_and_keeps_within_memory(model_config, own):
    engine, arrivals = make_engine(model_config, TIGHT, own=own), [[1300] * 6, [20000]]

    steps = serve(engine, arrivals)

    assert steps == serve(make_engine(model_config, TIGHT), arrivals)
    assert engine.scheduler.num_steps == len(steps)


@pytest.mark.parametrize(
    ("own", "message"),
    [(Counting, "Derive it from that class"), ("no.such.Scheduler", "cannot be imported"), ("Mine", "module.Class")],
)
def test_a_scheduler_that_cannot_be_extended_is_refused(model_config, own, message):
    with pytest.raises(StrataError, match=message):
        make_engine(model_config, TIGHT, own=own)
