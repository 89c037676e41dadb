from types import SimpleNamespace

from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from strata_vllm.drafting.spare_states import MEMORY_STEPS, SpareStates

MOST = 3


def spare_states(names):
    """Request n has the blocks 10 n to 10 n + 3, of which the last three are for drafts."""
    manager = MambaManager.__new__(MambaManager)
    manager.req_to_blocks = {
        name: [SimpleNamespace(block_id=10 * int(name) + place) for place in range(1 + MOST)] for name in names
    }
    return SpareStates(SimpleNamespace(coordinator=SimpleNamespace(single_type_managers=[manager])), MOST)


def step(states, names, length, **verified):
    scheduled = SimpleNamespace(
        num_scheduled_tokens=dict.fromkeys(names, 1),
        num_spec_tokens_to_schedule=length,
        scheduled_spec_decode_tokens={name: [0] * count for name, count in verified.items()},
    )
    return tuple(map(sorted, states.after(scheduled, list(names))))


def test_a_length_keeps_its_states_for_a_while_and_gets_them_back():
    states = spare_states("1")
    assert step(states, "1", 3) == ([], [])

    assert not any(step(states, "1", 1)[0] for _ in range(MEMORY_STEPS - 1))
    assert step(states, "1", 1) == ([12, 13], [])
    assert step(states, "1", 2) == ([13], [12])


def test_a_burst_holds_no_states_for_its_first_requests_longer_window():
    states = spare_states("123")
    step(states, "1", 3)

    assert step(states, "123", 1, **{"1": 3}) == ([22, 23, 32, 33], [])
    assert step(states, "123", 1)[0] == [22, 23, 32, 33]  # the first resumes from one of its own
    assert step(states, "123", 1)[0] == [12, 13, 22, 23, 32, 33]
