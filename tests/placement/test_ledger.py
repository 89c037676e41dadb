import random

from strata_placement.ledger import PoolDemand, PromptCost, choose_chunk, conversation_limit, share_slots
from strata_placement.sizes import GIB, MIB
from tests.support.planning import flash_next

COST = PromptCost(fixed=1500 * MIB, per_token=256 * 1024)


def test_flash_nexts_published_conversation_sizes():
    layers = flash_next("iq3_s").layers
    assert sum(layer.state_bytes for layer in layers) == 108 * MIB
    assert sum(layer.kv_values for layer in layers) * 2 * 262144 == 6 * GIB


def test_the_chunk_follows_what_can_be_lent():
    chunks = [choose_chunk(COST, size * MIB, 32768) for size in (0, 1700, 2600, 3600, 4700, 8000, 16000)]
    assert chunks == [256, 768, 4096, 8192, 8192, 17408, 32768]
    assert choose_chunk(COST, 16 * GIB, 100) == 100


def test_full_conversations_leave_room_for_a_prompt():
    for room in range(1600 * MIB, 30 * GIB, 777 * MIB):
        assert 0 < conversation_limit(room, COST) <= room - COST.of(256)


def test_slots_fit_their_pages_and_never_fall_as_memory_grows():
    generator, page = random.Random(0), 32 * MIB
    for _ in range(30):
        pools = [PoolDemand(generator.randint(MIB, 3 * MIB), 64 * generator.randint(1, 9)) for _ in range(5)]
        before = [0] * len(pools)
        for budget in sorted(generator.randrange(8 * GIB) for _ in range(6)):
            slots = share_slots(pools, budget, page)
            used = sum(-(-count * pool.slot_bytes // page) * page for count, pool in zip(slots, pools, strict=True))
            assert used <= budget
            assert budget - used < page or slots == [pool.num_experts for pool in pools]
            assert all(now >= then for now, then in zip(slots, before, strict=True))
            before = slots
