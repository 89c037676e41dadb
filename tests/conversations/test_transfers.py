"""A worker's saves and restores, on real files, between caches whose blocks differ."""

import errno
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

from benchmarks.harness.metrics import wait_until
from strata_placement.sizes import GIB, MIB
from strata_vllm.conversations import entries
from strata_vllm.conversations.entries import SPAN_TOKENS, Entries, Span
from strata_vllm.conversations.layers import KvLayer, StateLayer
from strata_vllm.conversations.messages import Job, Jobs
from strata_vllm.conversations.space import Space
from strata_vllm.conversations.transfers import Transfers

END, ROOM, INPUTS = 2304, 3072, 3
LAYOUTS = [(256, 256, 0), (768, 64, 3), (48, 16, 1)]  # tokens in a block and in a page, and drafts


def spans_of(conversation, end=END):
    return [Span(at, bytes([conversation])) for at in (*range(SPAN_TOKENS, end, SPAN_TOKENS), end)]


class Worker:
    """Attention, a sparse index, a recurrent layer and a draft's attention, with their blocks shuffled."""

    def __init__(self, folder, block_size=256, page_size=256, num_drafts=0, limit=GIB, check=lambda: None):
        num_blocks = ROOM // block_size
        self.table = random.Random(block_size).sample(range(num_blocks), num_blocks)
        self.kv, self.draft = torch.zeros(2, ROOM // page_size, 2, page_size, 16, dtype=torch.bfloat16)
        self.index = torch.zeros(num_blocks, 1, block_size // 4, 8, dtype=torch.bfloat16)
        self.inputs, self.state = torch.zeros(num_blocks, INPUTS + num_drafts, 6), torch.zeros(num_blocks, 2, 4, 4)
        states = [self.inputs.transpose(1, 2) if is_conv_state_dim_first() else self.inputs, self.state]
        layers = [
            KvLayer(self.kv, 1, "kv", 0, block_size, False),
            KvLayer(self.index, 4, "index", 0, block_size, False),
            StateLayer(states, num_drafts, "state", 0, block_size, False),
            *([KvLayer(self.draft, 1, "draft", 0, block_size, True)] if num_drafts else []),
        ]
        self.block_size, self.entries, self.space = block_size, Entries(folder / "model", {}), Space(folder, limit)
        self.transfers = Transfers(layers, self.entries, self.space, torch.device("cpu"), check)

    def compute(self, conversation):
        generator = torch.Generator().manual_seed(conversation)
        for cache in (self.kv, self.index, self.inputs, self.state, self.draft):
            cache.normal_(generator=generator)
        return self

    def held(self):
        """What a model would read, in the order of its tokens."""
        last = self.table[(END - 1) // self.block_size]
        return [self.by_token(self.kv), self.by_token(self.index), self.inputs[last, :INPUTS], self.state[last]]

    def by_token(self, cache):
        blocks = cache.transpose(1, 2).reshape(len(self.table), -1)
        return blocks[self.table[: END // self.block_size]].flatten()

    def save(self, conversation):
        self.run(Jobs(saves=[Job("save", spans_of(conversation), (self.table,))]))

    def restores(self, conversation, first=0):
        return not self.run(Jobs(loads=[Job("load", spans_of(conversation), (self.table,), first)])).failed_recving

    def run(self, jobs):
        self.transfers.start(jobs, has_failed=False)
        deadline = time.monotonic() + 30
        while not (report := self.transfers.report(EMPTY_MODEL_RUNNER_OUTPUT).kv_connector_output):
            assert time.monotonic() < deadline
            time.sleep(0.002)
        return report

    def count(self, name):
        return sum(each.value for each in self.transfers.samples(True) if each.metric == f"strata_disk_cache_{name}")


def agree(first, second):
    return all(map(torch.equal, first.held(), second.held()))


def files_in(folder):
    return sorted(folder.glob("model/*/*"))


@pytest.mark.parametrize(("saver", "restorer"), list(itertools.permutations(LAYOUTS, 2)))
def test_neither_blocks_nor_drafts_change_what_is_restored(tmp_path, saver, restorer):
    before, after = Worker(tmp_path, *saver).compute(1), Worker(tmp_path, *restorer).compute(2)

    before.save(1)

    assert after.restores(1)
    assert agree(before, after)
    if restorer[2]:
        assert torch.equal(after.by_token(after.draft), before.by_token(before.draft) * bool(saver[2]))


@pytest.mark.parametrize("is_stepping", [False, True])
def test_a_save_rests_only_beside_steps(tmp_path, is_stepping, monkeypatch):
    worker, rests = Worker(tmp_path).compute(1), []
    clock = SimpleNamespace(monotonic=lambda: 1.0, thread_time=time.thread_time, sleep=rests.append)
    monkeypatch.setattr("strata_vllm.conversations.transfers.time", clock)
    if is_stepping:
        worker.transfers.step_began()

    worker.save(1)

    assert len(rests) == len(files_in(tmp_path)) * is_stepping


@pytest.mark.parametrize("run_bytes", [1, 128 << 10, MIB])  # one, two and all of attention's spans
def test_the_length_of_runs_does_not_change_what_is_restored(tmp_path, run_bytes, monkeypatch):
    monkeypatch.setattr("strata_vllm.conversations.runs.RUN_BYTES", run_bytes)
    before, after = (Worker(tmp_path, num_drafts=1).compute(conversation) for conversation in (1, 2))
    before.save(1)
    before.entries.path(spans_of(1)[1], "draft").unlink()

    assert after.restores(1)

    drafts = before.by_token(before.draft).view(END, -1)
    drafts[SPAN_TOKENS : 2 * SPAN_TOKENS] = 0
    assert agree(before, after)
    assert torch.equal(after.by_token(after.draft), drafts.flatten())


def test_every_bad_entry_of_a_run_is_found_by_one_restore(tmp_path):
    worker = Worker(tmp_path).compute(1)
    worker.save(1)
    short, missing, long = (worker.entries.path(span, "kv") for span in spans_of(1))
    short.write_bytes(short.read_bytes()[:-1])
    missing.unlink()
    long.write_bytes(long.read_bytes() + b"0")

    assert not worker.restores(1)

    assert worker.count("rejected_total") == 3
    worker.save(1)
    assert worker.restores(1)


def test_blocks_that_memory_already_holds_are_left_alone(tmp_path):
    before, after = Worker(tmp_path).compute(1), Worker(tmp_path)
    before.save(1)

    assert after.restores(1, first=1280)

    restored, saved = (worker.by_token(worker.kv).view(END, -1) for worker in (after, before))
    assert not restored[:1280].any()
    assert torch.equal(restored[1280:], saved[1280:])


def test_a_flipped_bit_anywhere_is_rejected_and_saved_again(tmp_path):
    before, after, rng = Worker(tmp_path).compute(1), Worker(tmp_path), random.Random(0)
    before.save(1)

    for num_flips, place in enumerate([*range(entries.HEADER_BYTES), *[None] * 14], start=1):
        data = bytearray((path := rng.choice(files_in(tmp_path))).read_bytes())
        data[rng.randrange(len(data)) if place is None else place] ^= 1 << rng.randrange(8)
        path.write_bytes(data)

        assert not after.restores(1)
        assert after.count("rejected_total") == num_flips
        before.save(1)
        assert after.restores(1)
        assert agree(before, after)


def test_an_entry_under_another_name_is_rejected(tmp_path):
    worker = Worker(tmp_path).compute(1)
    worker.save(1)
    first, second, _ = (worker.entries.path(span, "kv") for span in spans_of(1))

    second.write_bytes(first.read_bytes())

    assert not worker.restores(1)


def save_until_killed(folder, conversation, first_function, num_calls, limit):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    calls = 0

    def count(frame, *_):
        nonlocal calls
        calls += calls > 0 or frame.f_code.co_name == first_function
        if calls == num_calls:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(count)
    for again in itertools.count():
        Worker(folder, limit=limit).compute(conversation + again).save(conversation + again)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kill_9_at_20_points_leaves_nothing_wrong(tmp_path):
    rng, limit, num_cut_short = random.Random(0), MIB, 0
    for conversation in range(0, 200, 10):
        # Most calls are in making room, so half of the kills are aimed at the writing.
        point = ("_save", rng.randrange(1000, 12000)) if conversation % 20 else ("_replace", rng.randrange(1, 1000))
        arguments = tmp_path, conversation, *point, limit
        child = multiprocessing.get_context("fork").Process(target=save_until_killed, args=arguments)
        child.start()
        child.join(60)
        assert child.exitcode == -signal.SIGKILL

        for each in {bytes.fromhex(span.name.partition("-")[2])[0] for span in tmp_path.glob("model/*-*")}:
            right, worker = Worker(tmp_path, limit=limit).compute(each), Worker(tmp_path, limit=limit)
            if not worker.restores(each):
                num_cut_short += each >= conversation
                right.save(each)
                assert worker.restores(each)
            assert agree(right, worker)
        assert sum(held.num_bytes for held in Space(tmp_path).spans()) <= limit

    assert num_cut_short >= 5


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_save_does_not_keep_the_lock(tmp_path):
    child = multiprocessing.get_context("fork").Process(target=signal.pause)
    with Space(tmp_path).locked():
        child.start()
    try:
        worker = Worker(tmp_path).compute(1)
        worker.save(1)
        assert worker.restores(1)
    finally:
        child.kill()


def test_the_limit_holds_and_the_least_recently_used_goes(tmp_path):
    worker = Worker(tmp_path, limit=600_000).compute(1)  # two conversations and a little
    worker.save(1)
    worker.save(2)
    worker.restores(1)

    worker.save(3)

    assert [worker.restores(conversation) for conversation in (1, 2, 3)] == [True, False, True]
    assert worker.count("evictions_total")
    assert sum(path.stat().st_blocks * 512 for path in tmp_path.rglob("*")) <= 600_000


def test_a_conversation_over_the_limit_evicts_nothing(tmp_path):
    worker = Worker(tmp_path, limit=300_000, num_drafts=1).compute(1)
    Worker(tmp_path, limit=300_000).compute(2).save(2)

    worker.save(1)

    assert worker.count("failed_saves_total") == 1
    assert worker.restores(2)


def test_two_servers_share_the_larger_limit_and_never_mix(tmp_path):
    workers = [Worker(tmp_path, limit=limit).compute(index) for index, limit in enumerate([300_000, GIB])]
    workers[1].save(1)

    def save_many(index):
        for conversation in range(index, 12, 2):
            workers[index].save(conversation)

    threads = [threading.Thread(target=save_many, args=[index]) for index in range(2)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()

    reader = Worker(tmp_path)
    assert all(reader.restores(each) and agree(reader, workers[each % 2]) for each in range(12))


def fill_disk(monkeypatch, folder, room):
    """A disk of 20 MB, of which a twentieth is to stay free, and on which other files leave the cache `room`."""

    def usage(_):
        used = sum(held.num_bytes for held in Space(folder).spans())
        return SimpleNamespace(total=20_000_000, free=max(0, 1_000_000 + room - used))

    monkeypatch.setattr(shutil, "disk_usage", usage)


@pytest.mark.parametrize(("room", "left"), [(600_000, [2, 3]), (300_000, [3]), (-1_000_000, [])])
def test_eviction_relieves_a_disk_that_something_else_has_filled(tmp_path, monkeypatch, room, left):
    worker = Worker(tmp_path).compute(1)
    worker.save(1)
    worker.save(2)
    fill_disk(monkeypatch, tmp_path, room)

    worker.save(3)

    assert [conversation for conversation in (1, 2, 3) if worker.restores(conversation)] == left
    assert sum(held.num_bytes for held in Space(tmp_path).spans()) <= max(0, room)
    assert worker.count("failed_saves_total") == (not left)


def test_eviction_relieves_a_quota_that_the_disk_does_not_show(tmp_path, monkeypatch):
    worker = Worker(tmp_path).compute(1)
    worker.save(1)
    worker.save(2)
    quota = len(files_in(tmp_path))

    def open_within_quota(path):
        if len(files_in(tmp_path)) >= quota:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return path.open("wb")

    monkeypatch.setattr(entries, "open_private", open_within_quota)
    worker.save(3)

    assert [worker.restores(conversation) for conversation in (1, 2, 3)] == [False, True, True]


def test_a_disk_that_takes_nothing_gives_a_warning(tmp_path, monkeypatch):
    worker, warnings = Worker(tmp_path).compute(1), []
    monkeypatch.setattr(entries, "open_private", lambda path: open("/dev/full", "wb"))  # noqa: SIM115
    monkeypatch.setattr(worker.transfers, "_warn", lambda *parts: warnings.append(parts[-1]))

    worker.save(1)

    assert [error.errno for error in warnings] == [errno.ENOSPC]
    assert not worker.restores(1)


def saved_now(worker, jobs):
    worker.transfers.start(jobs, has_failed=False)
    report = worker.transfers.report(EMPTY_MODEL_RUNNER_OUTPUT).kv_connector_output
    return report.kv_connector_worker_meta.names if report else []


@pytest.mark.parametrize("obstacle", ["lock", "write"])
def test_stuck_saves_give_their_blocks_to_a_request_and_never_read_them_again(tmp_path, monkeypatch, obstacle):
    worker, reached, released = Worker(tmp_path).compute(1), threading.Event(), threading.Event()
    saves = [Job(str(conversation), spans_of(conversation), (worker.table,)) for conversation in (1, 2)]
    with ExitStack() as stack:
        if obstacle == "lock":
            stack.enter_context(Space(tmp_path).locked())
        else:
            stack.callback(released.set)
            stack.enter_context(patch.object(worker.entries, "write", lambda *_: reached.set() or released.wait(30)))
        assert saved_now(worker, Jobs(saves=saves)) == []
        wait_until(lambda: worker.space.locked_out_at if obstacle == "lock" else reached.is_set())
        monkeypatch.setattr("strata_vllm.conversations.transfers.GRACE_SECONDS", 600)
        assert saved_now(worker, Jobs(are_blocks_wanted=True)) == []
        monkeypatch.setattr("strata_vllm.conversations.transfers.GRACE_SECONDS", 0)
        assert saved_now(worker, Jobs()) == []

        assert saved_now(worker, Jobs(are_blocks_wanted=True)) == ["1", "2"]

    assert worker.run(Jobs(saves=[Job("3", spans_of(3), (worker.table,))])).kv_connector_worker_meta.names == ["3"]
    assert {entry.parent.name[-2:] for entry in files_in(tmp_path)} == {"03"}
    assert worker.count("failed_saves_total") == 2


def test_a_stuck_restore_is_given_up_and_writes_no_block_later(tmp_path, monkeypatch):
    Worker(tmp_path).compute(1).save(1)
    worker, released = Worker(tmp_path), threading.Event()
    read_into = worker.entries.read_into
    monkeypatch.setattr(worker.entries, "read_into", lambda *args: released.wait(30) and read_into(*args))
    worker.transfers.start(Jobs(loads=[Job("load", spans_of(1), (worker.table,))]), has_failed=False)
    monkeypatch.setattr("strata_vllm.conversations.transfers.STUCK_SECONDS", 0)

    assert worker.run(Jobs()).failed_recving == {"load"}

    released.set()
    worker.transfers._last_load.result()
    assert not any(cache.any() for cache in worker.held())
    assert worker.transfers.report(EMPTY_MODEL_RUNNER_OUTPUT).kv_connector_output is None


def test_only_the_user_can_read_the_folder_however_it_was_left(tmp_path):
    (folder := tmp_path / "conversations").mkdir()
    folder.chmod(0o755)

    Worker(folder).compute(1).save(1)

    assert files_in(folder) and not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_nothing_is_saved_once_the_models_files_have_changed(tmp_path):
    Worker(tmp_path, check=lambda: 1 / 0).compute(1).save(1)

    assert not files_in(tmp_path)


def test_an_empty_step_waits_for_a_load_unless_others_have_tokens(tmp_path, monkeypatch):
    Worker(tmp_path).compute(1).save(1)
    worker, released = Worker(tmp_path), threading.Event()
    monkeypatch.setattr(KvLayer, "put", lambda *_: released.wait(30))
    monkeypatch.setattr("strata_vllm.conversations.transfers.IDLE_SECONDS", 60)
    worker.transfers.start(Jobs(loads=[Job("load", spans_of(1), (worker.table,))]), has_failed=False)

    def has_loaded(busy_seconds):
        monkeypatch.setattr("strata_vllm.conversations.transfers.BUSY_SECONDS", busy_seconds)
        worker.transfers.step_began()
        worker.transfers.wait_if_idle()
        return worker.transfers.report(EMPTY_MODEL_RUNNER_OUTPUT).kv_connector_output is not None

    assert not has_loaded(busy_seconds=60)
    threading.Timer(0.1, released.set).start()
    assert has_loaded(busy_seconds=0)


def test_abandoning_waits_for_the_threads_at_the_blocks_and_keeps_the_rest_out(tmp_path, monkeypatch):
    Worker(tmp_path).compute(1).save(1)
    worker, together, released, puts = Worker(tmp_path), threading.Barrier(3), threading.Event(), []

    def put(*_):
        together.wait(30)
        released.wait(30)
        puts.append(abandoning.is_alive())

    monkeypatch.setattr(KvLayer, "put", put)
    monkeypatch.setattr(worker.transfers, "_readers", ThreadPoolExecutor(2))
    abandoning = threading.Thread(target=worker.transfers.abandon)
    worker.transfers.start(Jobs(loads=[Job("load", spans_of(1), (worker.table,))]), has_failed=False)
    together.wait(30)
    abandoning.start()
    abandoning.join(0.2)
    released.set()

    assert worker.run(Jobs()).failed_recving == {"load"}
    assert puts == [True, True]
