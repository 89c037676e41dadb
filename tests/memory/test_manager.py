"""Who gets a card's pages, on a pretended card of 1 GiB with 640 MiB of experts."""

import logging
from types import SimpleNamespace

import pytest
import torch

from strata_placement.ledger import SLACK_BYTES
from strata_placement.sizes import GIB, MIB
from strata_vllm.experts.pools import PAGE_BYTES
from strata_vllm.memory import low_warning, manager
from strata_vllm.memory.kv_pages import KvPages
from strata_vllm.memory.token_buffers import TokenBuffer
from tests.support.host_driver import HostDriver
from tests.support.managed_card import BLOCK, RESERVE, make_card


@pytest.fixture
def rig():
    rig = make_card()
    rig.memory.open()
    return rig


@pytest.fixture
def log(caplog, monkeypatch):
    for module in (manager, low_warning):
        monkeypatch.setattr(module, "logger", logging.getLogger("manager"))
    caplog.set_level(logging.INFO)
    return caplog


def unused(rig):
    return rig.memory.gauge.free_bytes() - RESERVE - SLACK_BYTES


def test_the_cache_waits_until_it_is_opened_and_then_takes_what_is_left():
    rig = make_card()
    rig.memory.prepare(300, True, 0)
    assert rig.cache.num_bytes == 0
    rig.memory.open()
    assert 0 <= unused(rig) < PAGE_BYTES


def test_a_cap_holds_by_our_own_accounting_when_nvml_has_no_figure():
    rig = make_card(cap=GIB, capacity=8 * GIB)
    rig.memory.open()
    assert 0 <= unused(rig) < PAGE_BYTES
    assert 0 < rig.driver.used_bytes < GIB - RESERVE - SLACK_BYTES - 256 * MIB  # less a CUDA context
    assert rig.driver.torch_limit < GIB - rig.driver.used_bytes


def test_a_prompt_borrows_what_it_needs_and_gives_it_back(rig):
    full = rig.cache.num_bytes
    for num_tokens, loan in ((1024, 96 * MIB), (4096, 192 * MIB), (2000, 192 * MIB)):
        rig.memory.prepare(num_tokens, True, 0)
        assert rig.cache.num_bytes == full - loan
    rig.memory.prepare(3, False, 0)
    assert rig.cache.num_bytes == full - loan  # until the first token is out
    rig.memory.prepare(3, False, 0)
    assert rig.cache.num_bytes == full
    assert rig.memory.pages_lent == 192 * MIB // PAGE_BYTES


def test_a_prompt_that_cannot_be_afforded_is_refused_before_it_runs(rig, log):
    rig.card.others_bytes = 400 * MIB
    with pytest.raises(torch.OutOfMemoryError):
        rig.memory.prepare(20000, True, 0)
    rig.memory.recover()
    rig.memory.prepare(rig.memory.chunk, True, 0)
    assert "GPU 3 (Pretend) cuts the prompt chunk to" in log.text


def test_a_loan_shrinks_to_a_shorter_chunk_if_the_conversation_needs_the_memory():
    rig = make_card(capacity=GIB - RESERVE, reserve=0)
    rig.memory.open()
    rig.memory.prepare(rig.cache.num_bytes // rig.memory.prompt_cost.per_token - 2048, True, 0)
    assert rig.cache.num_bytes == 0

    rig.memory.kv.use(range(1, 33))
    rig.memory.prepare(1024, True, 0)

    assert rig.memory.lent_bytes == 96 * MIB and rig.cache.num_bytes > 0


def test_conversations_take_pages_as_they_use_them_and_start_from_zeros(rig):
    full, kv = rig.cache.num_bytes, rig.memory.kv
    kv.range.tensor[50 * BLOCK] = 7  # lands on the scratch page
    kv.use(range(40, 72))
    rig.memory.prepare(1, False, 0)
    assert rig.cache.num_bytes == full - 32 * BLOCK
    assert not kv.range.tensor[40 * BLOCK : 72 * BLOCK].any()

    kv.range.tensor[41 * BLOCK : 42 * BLOCK] = 5
    kv.keep_only([41])
    rig.memory.prepare(1, False, 0)
    assert rig.cache.num_bytes == full
    assert (kv.range.tensor[41 * BLOCK : 42 * BLOCK] == 5).all()


def test_chunk_sized_buffers_have_memory_only_during_a_prompt(rig):
    rows, scratch = torch.empty(32768, 2048, dtype=torch.int32), torch.empty(48 * MIB, dtype=torch.uint8)
    buffers = [TokenBuffer(rig.driver, rows, 8192), TokenBuffer(rig.driver, scratch, 0)]
    rig.memory.admit(*buffers)

    rig.memory.prepare(4096, True, 0)
    rows[:4096] = torch.arange(4096)[:, None]
    assert rows[:4096, 0].tolist() == list(range(4096))
    assert [buffer.range.backed_bytes for buffer in buffers] == [32 * MIB, 48 * MIB]
    for _ in range(2):
        rig.memory.prepare(0, False, 0)
    assert [buffer.range.backed_bytes for buffer in buffers] == [4 * MIB, 0]


def test_a_prompt_that_fits_a_graph_moves_no_pages_unless_the_workspace_lacks_rows(rig):
    workspace = TokenBuffer(rig.driver, torch.empty(48 * MIB, dtype=torch.uint8), 0, standing_bytes=6 * MIB)
    rig.memory.admit(workspace)
    rig.memory.recover()
    pages, synchronized = dict(rig.driver.pages), []
    rig.driver.synchronize = lambda: synchronized.append(True)

    rig.memory.prepare(16, True, 0, num_requests=2)
    assert (rig.driver.pages, synchronized, workspace.range.backed_bytes) == (pages, [], 6 * MIB)

    rig.memory.prepare(16, True, 0, num_requests=3)
    assert workspace.range.backed_bytes == 48 * MIB


def test_a_prompts_own_buffers_do_not_shorten_the_chunk(rig):
    rig.memory.admit(TokenBuffer(rig.driver, torch.empty(32768, 8192, dtype=torch.int32), 32768))
    rig.memory.prepare(300, True, 0)
    chunk, headroom = rig.memory.chunk, rig.memory.headroom

    rig.memory.prepare(chunk, True, 0)

    assert (rig.memory.chunk, rig.memory.headroom) == (chunk, headroom)


def test_the_guard_sheds_warns_once_and_takes_pages_back(rig, log):
    full = rig.cache.num_bytes
    for _ in range(3):
        rig.card.others_bytes = rig.card.free_bytes() - 50 * MIB
        rig.memory.guard()
        assert 0 <= unused(rig) < PAGE_BYTES
        rig.card.others_bytes = 0
        rig.memory.guard()
        assert rig.cache.num_bytes == full
    assert log.text.count("GPU 3 (Pretend) has 50 MiB free") == 1
    assert rig.memory.gauge.lowest_free == 50 * MIB


@pytest.mark.parametrize("others_bytes", [0, 64 * MIB])
def test_the_guard_blames_other_programs_only_for_what_they_took(rig, log, others_bytes):
    full, spent = rig.cache.num_bytes, SLACK_BYTES + PAGE_BYTES + MIB
    rig.driver.torch_bytes, rig.card.others_bytes = lambda: spent, others_bytes

    rig.memory.guard()

    assert rig.cache.num_bytes < full
    assert rig.memory.gauge.free_bytes() >= RESERVE
    assert ("Close other programs" in log.text) == bool(others_bytes)


def test_running_out_of_memory_shrinks_the_cache_for_a_while(rig, monkeypatch):
    full = rig.cache.num_bytes
    monkeypatch.setattr(manager, "CAUTION_SECONDS", 1000)
    rig.memory.recover()
    rig.memory.guard()
    assert rig.cache.num_bytes == full - 256 * MIB
    monkeypatch.setattr(manager, "time", SimpleNamespace(monotonic=lambda: 1e12))
    rig.memory.guard()
    assert rig.cache.num_bytes == full


@pytest.mark.parametrize(("block_mib", "page_mib"), [(1, 2), (15, 2), (16, 4), (45, 8)])
def test_large_blocks_move_in_large_pages(block_mib, page_mib):
    tensor = SimpleNamespace(size=8 * block_mib * MIB, block_stride=block_mib * MIB)
    kv = KvPages(HostDriver(), SimpleNamespace(kv_cache_tensors=[tensor], num_blocks=8), layers_outermost=False)
    kv.use([3, 7])
    kv.range.back(kv.wanted)
    blocks = kv.range.tensor.view(8, -1)
    blocks[3], blocks[7], blocks[5] = 3, 7, 5

    assert kv.range.page_bytes == page_mib * MIB
    assert (blocks[3] == 3).all() and (blocks[7] == 7).all()


def test_memory_that_nvml_shows_and_the_card_refuses_is_not_counted_on():
    rig = make_card(capacity=640 * MIB, reserve=128 * MIB)
    rig.card.others_bytes = -GIB
    rig.memory.open()
    full = rig.cache.num_bytes
    assert 0 < full <= rig.driver.capacity - 128 * MIB

    rig.memory.kv.use(range(1, 65))
    rig.memory.prepare(1, False, 0)
    rig.memory.guard()

    assert rig.cache.num_bytes == full - 64 * BLOCK


@pytest.mark.parametrize("num_tokens", [8, 300])
def test_a_tower_borrows_only_while_it_runs_and_shares_its_steps_loan(rig, num_tokens):
    rig.memory.prepare(num_tokens, True, 0)
    loan, cached = rig.memory.lent_bytes, rig.cache.num_bytes

    with rig.memory.lending_to_tower(200 * MIB):
        assert 200 * MIB <= unused(rig) < 200 * MIB + PAGE_BYTES
    assert (rig.memory.lent_bytes, rig.cache.num_bytes) == (loan, cached)
    with rig.memory.lending_to_tower(loan):
        assert rig.cache.num_bytes == cached

    with pytest.raises(torch.OutOfMemoryError), rig.memory.lending_to_tower(200 * MIB):
        raise torch.OutOfMemoryError
    rig.memory.recover()
    assert rig.memory.lent_bytes == 0


def test_a_first_token_that_ends_its_reply_does_not_wait_for_the_loans_return(rig):
    full = rig.cache.num_bytes
    rig.memory.prepare(1024, True, 0)
    rig.memory.prepare(0, False, 0)
    assert rig.cache.num_bytes == full - 96 * MIB
    rig.memory.prepare(0, False, 0)
    assert rig.cache.num_bytes == full


def test_a_turn_takes_over_the_pages_of_the_last_and_its_reply_gives_up_the_rest(rig):
    full, kv = rig.cache.num_bytes, rig.memory.kv
    kv.use(range(1, 65))
    rig.memory.prepare(1, False, 0)
    pages = dict(rig.driver.pages)

    kv.keep_only([])
    rig.memory.prepare(0, False, 0)
    kv.use(range(1, 33))
    for has_prompt in (True, False):
        rig.memory.prepare(8, has_prompt, 0)
        assert rig.driver.pages == pages
    rig.memory.prepare(1, False, 0)

    assert rig.cache.num_bytes == full - 32 * BLOCK


@pytest.mark.parametrize("last_tokens", [0, 1024])
def test_what_an_idle_server_still_holds_goes_back_to_the_experts(rig, last_tokens, monkeypatch):
    full = rig.cache.num_bytes
    rig.memory.kv.use(range(1, 33))
    rig.memory.prepare(1024, True, 0)
    rig.memory.kv.keep_only([])
    rig.memory.prepare(last_tokens, last_tokens > 0, 0)
    rig.memory.guard()
    assert rig.cache.num_bytes == full - 96 * MIB - 32 * BLOCK

    monkeypatch.setattr(manager, "IDLE_SECONDS", -1)
    rig.memory.guard()

    assert (rig.cache.num_bytes == full) == (last_tokens == 0)


def test_a_prompt_with_a_graph_borrows_nothing_and_a_short_one_less_than_a_long_one():
    rig = make_card(top_k=1, standing_tokens=128)
    rig.memory.open()
    assert rig.memory.slack == SLACK_BYTES + 112 * 32 * 1024
    loans = []
    for num_tokens in (128, 255, 256):
        rig.memory.prepare(num_tokens, True, 0)
        loans.append(rig.memory.lent_bytes - num_tokens * 32 * 1024 * (num_tokens > 128))

    assert loans == [0, (64 - 36 + 8 * 3) * MIB, 64 * MIB]  # a buffer of 8 experts, and of 12
