"""The scheduler's marks and parking. The pretended model checks every block that a step reads."""

import random
from types import SimpleNamespace

import pytest

from strata_vllm.conversations.turns import openings
from strata_vllm.engine import retention
from tests.support.pretended_model import BLOCK, FIRST_WORD, QUESTION, REPLY, STOP, THINK, Engine, next_token

SHAPES = [
    {"kind": "attention"},
    {"depth": 1},
    {"depth": 2},
    {"drafts": 3, "depth": 1},
    {"drafts": 3, "depth": 2, "has_checkpoints": True},
]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(retention, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(openings, "LEAST_SYSTEM_TOKENS", 20)
    return clock


def words(count, seed=0):
    return random.Random(seed).choices(range(FIRST_WORD, 300), k=count)


def ask(history, count, seed=0):
    return [*history, QUESTION, *words(count, seed), REPLY, THINK]


def tiers(engine):
    return dict(zip(("vram", "ram", "disk"), engine.account.hits, strict=True))


@pytest.mark.parametrize("stops", [True, False], ids=["stopped", "cut short"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_turn_continues_from_the_last_token_in_one_step(shape, stops):
    engine, missed = Engine(**shape), []
    history, _ = engine.turn(words(50), 9, stops=stops)
    for seed in range(20):
        num_steps, length = len(engine.steps), len(history)
        prompt = history + words(21, seed)
        history, cached = engine.turn(prompt, 200 if stops else 9, stops=stops)

        assert list(engine.steps[num_steps].values()) == [len(prompt) - cached] or cached % BLOCK == 0
        missed.append(length - cached)

    assert sum(count <= 1 for count in missed) >= 16, missed  # but for those whose window ends with a block


@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
def test_states_are_kept_after_the_system_prompt_and_where_the_reply_began(shape):
    engine, system = Engine(**shape), words(41)
    first = ask(system, 30)
    engine.turn(first)

    assert engine.turn(ask([*first[:-1], *words(5), STOP], 10))[1] == len(first) - 1
    assert engine.turn(first)[1] == len(first) - 1
    assert engine.turn(ask(system, 3, seed=1))[1] == len(system) + 1


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_a_fresh_prompt_keeps_the_state_at_its_last_blocks_end_too(has_checkpoints):
    engine = Engine(has_checkpoints=has_checkpoints)
    engine.turn([*words(70), REPLY, THINK], 2)

    assert [step["0"] for step in engine.steps[:2]] == ([71, 1] if has_checkpoints else [64, 7])
    assert engine.turn([*words(66), *words(9, seed=1)])[1] == 64


def test_a_cancelled_prompt_goes_on_from_its_last_chunk():
    engine, prompt = Engine(chunk=10), words(100)
    request = engine.add(prompt)
    for _ in range(3):
        engine.step()
    engine.scheduler.finish_requests(request.request_id, request.status.FINISHED_ABORTED)

    assert engine.turn(prompt)[1] == sum(step["0"] for step in engine.steps[:3]) == 26


@pytest.mark.parametrize("slots", [0, 100])
@pytest.mark.parametrize("length", [7, 50], ids=["within the first block", "longer"])
@pytest.mark.parametrize("other", [None, "two"])
def test_another_salt_finds_nothing(slots, length, other):
    engine = Engine(slots=slots)
    history, _ = engine.turn(words(length), 3, salt="one", stops=False)

    assert engine.turn(history + words(2), 1, salt=other)[1] == 0
    assert engine.turn(history + words(2), 1, salt="one")[1] == len(history) - 1


def test_with_no_ram_side_requests_leave_the_longest_conversation_in_vram():
    engine = Engine()
    history, _ = engine.turn(words(300), 3, stops=False)
    for seed in range(1, 4):
        engine.turn(words(200, seed), 3)

    assert engine.turn(history + words(5))[1] == len(history) - 1


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_parked_conversation_leaves_vram_and_returns_an_hour_later(shape, clock):
    engine = Engine(**shape, slots=200)
    history, _ = engine.turn(words(100), 3, stops=False)
    own = [dict(block) for block in engine.vram.values() if block]
    engine.turn(words(400, seed=1), 3)
    clock.now += 3600

    assert own and not any(block in own for block in engine.vram.values())
    assert engine.turn(history + words(5), 3)[1] == len(history) - 1
    assert tiers(engine) == {"vram": 0, "ram": 1, "disk": 0}
    assert engine.account.tokens[1] == len(history) - 1


@pytest.mark.parametrize(("chunk", "stays"), [(64, True), (32, False)])
def test_a_prompt_of_more_than_a_chunk_sends_every_parked_conversation_out_of_vram(chunk, stays):
    engine = Engine(slots=200)
    history, _ = engine.turn(words(400), 3, stops=False)
    request = engine.add(words(50, seed=1), 3)

    engine.scheduler.prepare_for([request], chunk)

    assert (len(engine.scheduler.retention.kept_blocks()) > 10) == stays
    assert engine.turn(history + words(5), 3)[1] == len(history) - 1


def test_a_long_tool_loop_evicts_its_own_old_states_and_keeps_the_one_before_its_reasoning():
    engine = Engine(slots=90)
    other, _ = engine.turn(words(100, seed=1), 3, stops=False)
    question = ask(words(30), 10)
    history, _ = engine.turn(question, 4, stops=False)
    for seed in range(14):
        history, _ = engine.turn(ask(history, 5, seed), 4, stops=False)
    engine.scheduler.kv_cache_manager.reset_prefix_cache()

    assert engine.account.num_evicted
    assert engine.turn(other + words(5), 1)[1] == len(other) - 1
    assert engine.turn(ask(question[:-1] + words(9), 5), 1)[1] == len(question) - 1


def test_a_conversation_larger_than_the_ram_evicts_nothing():
    engine = Engine(slots=20)
    history, _ = engine.turn(words(50), 3, stops=False)
    engine.turn(words(600, seed=1), 3)

    assert engine.turn(history + words(5))[1] == len(history) - 1 and tiers(engine)["ram"] == 1


def test_a_failed_step_spares_what_was_parked_before_a_good_one():
    engine = Engine(slots=100)
    earlier, _ = engine.turn(words(50), 3, stops=False)
    later, _ = engine.turn(words(50, seed=1), 3, stops=False)
    engine.fails_next = True
    engine.turn(words(5, seed=2))

    assert [engine.turn(history + words(5))[1] for history in (earlier, later)] == [len(earlier) - 1, 0]


def test_resetting_the_prefix_cache_empties_the_ram_too():
    engine = Engine(slots=100)
    history, _ = engine.turn(words(50))

    assert engine.scheduler.reset_prefix_cache()
    assert engine.turn(history + words(5))[1] == 0


@pytest.mark.parametrize(("on_card", "in_ram"), [(100, 12), (14, 100)], ids=["RAM is short", "the card is short"])
def test_with_kv_in_ram_requests_take_turns_at_whichever_blocks_run_out(on_card, in_ram):
    engine = Engine(drafts=3, blocks=on_card + in_ram, in_ram=in_ram)
    requests = [engine.add(words(70, seed), 60, stops=False) for seed in range(3)]
    engine.drain()

    assert all(request.num_output_tokens == 60 for request in requests)
    assert max(map(len, engine.steps)) == (2 if in_ram < on_card else 1)
    assert any(request.num_preemptions for request in requests) or in_ram > on_card


@pytest.mark.parametrize(
    ("seed", "is_paged"),
    [*((seed, False) for seed in (*range(10), 154)), *((seed, True) for seed in (1, 2, 3, 4, 8, 9))],
)
def test_no_mix_of_edits_cancels_preemptions_and_failures_reads_a_wrong_block(seed, is_paged, clock):
    rng = random.Random(seed)
    sizes = {"blocks": rng.choice([45, 70, 300]), "slots": rng.choice([0, 30, 300]), "chunk": rng.choice([12, 40, 999])}
    if is_paged:
        sizes["in_ram"] = rng.choice([22, sizes["blocks"] - 20])
    engine = Engine(**SHAPES[seed % len(SHAPES)] | sizes | {"depth": rng.choice([1, 2, 2, 3])})
    engine.drafts_stops = seed % 2
    engine.scheduler.ram_watch = watch = SimpleNamespace(num_slots=sizes["slots"])
    for _ in range(500):
        requests, chance = list(engine.requests.values()), rng.random()
        active = [request for request in requests if not request.is_finished()]
        if chance < 0.15 and len(active) < 4:
            base = rng.choice(requests[-6:]) if requests else None
            history = list(base.all_token_ids) if base and base.num_tokens < 200 else words(30, rng.randrange(3))
            if base and rng.random() < 0.4:
                history = history[: rng.choice([base.num_prompt_tokens - 1, rng.randrange(len(history))])]
            added = rng.choice([1, 2, 20, 50])
            prompt = ask(history, added, rng.random()) if rng.random() < 0.5 else history + words(added, rng.random())
            engine.add(prompt, rng.choice([1, 2, 7, 30]), rng.choice([None, None, None, "salt"]))
        elif chance < 0.17 and active:
            engine.scheduler.finish_requests(rng.choice(active).request_id, active[0].status.FINISHED_ABORTED)
        elif chance < 0.175:
            engine.fails_next = True
        elif chance < 0.19:
            watch.num_slots = sizes["slots"] * (chance > 0.18)
        clock.now += rng.choice([0.01, 0.01, 3])
        engine.step()
    engine.drain()

    for request in engine.requests.values():
        tokens = list(request.all_token_ids)
        assert all(tokens[at] == next_token(tokens[:at]) for at in range(request.num_prompt_tokens, len(tokens)))
    assert any(cached % BLOCK for cached in engine.cached.values())
    pool = engine.scheduler.kv_cache_manager.block_pool
    assert pool.get_num_free_blocks() == sizes["blocks"] - 1
