"""Strata's scheduler over workers that keep, in place of KV and states, the tokens which those stand for.

So every step can check that all which it reads belongs to its own request, at the right place. States lie in blocks as
vLLM's runner has them: one for each token of a window, with copies where a block ends.
"""

from collections import deque
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import torch
from vllm.config import CacheConfig, DeviceConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager, FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from strata_vllm.conversations.turns.openings import Openings
from strata_vllm.engine.messages import StepNotes, StepOutput, added_blocks
from strata_vllm.engine.scheduler import AsyncStrataScheduler
from strata_vllm.memory.ram_kv.shape import BlockSplit
from tests.support.tiny_models import tiny_model

BLOCK, CONTEXT, RING, GROUP = 16, 4096, 8, 4
STOP, QUESTION, REPLY, THINK, FIRST_WORD = range(1, 6)


@cache
def _model_config():
    return ModelConfig(str(tiny_model("granitemoe").folder), skip_tokenizer_init=True, max_model_len=CONTEXT)


def _groups(kind, num_drafts, has_checkpoints):
    def attention(size):
        return AttentionSpec(block_size=size, num_kv_heads=1, head_size=1, dtype=torch.float16)

    state = MambaManager.layer_config(
        MambaSpec(block_size=BLOCK, shapes=((1,),), dtypes=(torch.float32,)),
        enable_prefix_caching=True,
        num_speculative_blocks=num_drafts,
        num_prefill_checkpoint_blocks=int(has_checkpoints),
        prefill_checkpoint_alignment=4 if has_checkpoints else None,
    )
    layers = [FullAttentionManager.layer_config(attention(BLOCK)), state, state]
    layers.append(CircularBufferManager.layer_config(attention(RING)))
    return [KVCacheGroup.from_layers({str(i): layer}) for i, layer in enumerate(layers[: 4 if kind == "hybrid" else 1])]


def next_token(tokens):
    number = hash(tuple(tokens))
    return STOP if number % 11 == 0 else FIRST_WORD + number % 300


@dataclass
class _Running:
    tokens: list
    tables: list
    request: Request
    num_computed: int
    column: int
    num_accepted: int = 1


class Engine:
    def __init__(
        self, kind="hybrid", drafts=0, depth=2, blocks=400, slots=0, chunk=CONTEXT, has_checkpoints=False, in_ram=0
    ):
        """`depth` steps are in flight at once. The last `in_ram` blocks are for KV alone, as when that is paged."""
        config = VllmConfig(
            model_config=_model_config(),
            device_config=DeviceConfig("cpu"),
            cache_config=CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
            scheduler_config=SchedulerConfig(
                max_model_len=CONTEXT, is_encoder_decoder=False, max_num_batched_tokens=chunk, max_num_seqs=4
            ),
        )
        config.cache_config.num_gpu_blocks, config.cache_config.block_size = blocks, BLOCK
        config.scheduler_config.async_scheduling, config.num_hash_lookahead_tokens = True, int(drafts > 0)
        groups, zeroes = _groups(kind, drafts, has_checkpoints), kind == "hybrid"
        kv_config = KVCacheConfig(blocks, [], groups, prefix_cache_retention_interval=0, needs_kv_cache_zeroing=zeroes)
        self.scheduler = scheduler = AsyncStrataScheduler(config, kv_config, StructuredOutputManager(config), BLOCK)
        scheduler.num_spec_tokens = scheduler.num_lookahead_tokens = drafts
        scheduler.dynamic_sd_lookup = [drafts] * 5
        scheduler.turns.parking.num_slots, scheduler.turns._openings = slots, Openings([QUESTION], [REPLY])
        self._ram_ids = range(blocks - in_ram, blocks)
        if in_ram:
            scheduler.split_blocks(BlockSplit(0, blocks - in_ram, 2, 0.03))
        init_none_hash(sha256)
        self._hasher = get_request_block_hasher(BLOCK, sha256, config.num_hash_lookahead_tokens)
        self._is_hybrid, self._depth = kind == "hybrid", depth
        self.vram, self.ram, self._running, self._in_flight = {}, {}, {}, deque()
        self.requests, self.cached, self.steps, self.account = {}, {}, [], None
        self._failed_attempt, self.fails_next, self.drafts_stops = -1, False, False

    def add(self, prompt, max_tokens=40, salt=None, stops=True):
        name, sampling = str(len(self.requests)), SamplingParams(max_tokens=max_tokens, stop_token_ids=[STOP] * stops)
        self.requests[name] = Request(name, prompt, sampling, None, cache_salt=salt, block_hasher=self._hasher)
        self.scheduler.add_request(self.requests[name])
        return self.requests[name]

    def turn(self, prompt, *args, **kwargs):
        """Returns the prompt with its reply, and how many of its tokens were cached."""
        request = self.add(prompt, *args, **kwargs)
        self.drain()
        return list(request.all_token_ids), self.cached[request.request_id]

    def drain(self):
        for _ in range(5000):
            if not (self.scheduler.has_requests() or self._in_flight):
                return
            self.step()
        raise AssertionError("the requests do not end")

    def step(self):
        if is_scheduled := self.scheduler.has_requests():
            step = self.scheduler.schedule()
            self._in_flight.append((step, self._run(step)))
        if self._in_flight and (len(self._in_flight) >= self._depth or not is_scheduled):
            self.scheduler.update_from_output(*self._in_flight.popleft())

    def _run(self, step):
        notes, vram = StepNotes.of(step), self.vram
        moves, self.account = notes.moves, notes.moves.account
        for name in (*step.finished_req_ids, *step.preempted_req_ids):
            self._running.pop(name, None)
        self.ram = {slot: block for slot, block in self.ram.items() if slot < moves.num_slots}
        assert all(slot < moves.num_slots for *_, slot in moves.parked)
        if notes.attempt <= self._failed_attempt:
            return StepOutput([], has_failed=bool(step.num_scheduled_tokens))
        for _, source, block, offset in moves.settlings:
            vram[block] = {"state": vram[source]["state"], 0: vram[block][offset]}
        self.ram |= {slot: dict(vram[block]) for _, block, slot in moves.parked}
        if notes.kept_blocks is not None:
            for block in vram.keys() - {*notes.kept_blocks, *added_blocks(step)}:
                del vram[block]
        for block in added_blocks(step):
            vram.setdefault(block, {})
        if self.fails_next:
            self._failed_attempt, self.fails_next = notes.attempt, False
            vram.clear()
            return StepOutput([], has_failed=bool(step.num_scheduled_tokens))
        vram |= {block: dict(self.ram[slot]) for _, block, slot in moves.fetched}
        vram |= {block: dict(vram[source]) for _, source, block in moves.from_marks}
        vram |= {block: {} for block in step.new_block_ids_to_zero or ()}
        self._take_requests(step)
        names = list(step.num_scheduled_tokens)
        sampled = [self._compute(step, name) for name in names]
        vram |= {block: dict(vram[source]) for _, source, block in moves.to_marks}
        if names:
            self.steps.append(dict(step.num_scheduled_tokens))
        return StepOutput(names, sampled_token_ids=sampled)

    def _take_requests(self, step):
        for new in step.scheduled_new_reqs:
            start, request = new.num_computed_tokens, self.requests[new.req_id]
            tables = [list(table) for table in new.block_ids]
            self._running[new.req_id] = _Running(
                list(request.all_token_ids), tables, request, start, (start - 1) // BLOCK
            )
            self.cached.setdefault(new.req_id, start)
        for name, added in zip(
            step.scheduled_cached_reqs.req_ids, step.scheduled_cached_reqs.new_block_ids, strict=True
        ):
            for table, blocks in zip(self._running[name].tables, added or (), strict=False):
                table += blocks

    def _compute(self, step, name):
        running, num_drafts = self._running[name], len(step.scheduled_spec_decode_tokens.get(name, ()))
        start, end = running.num_computed, running.num_computed + step.num_scheduled_tokens[name]
        tokens, sampled = running.tokens[: end - num_drafts], []
        if len(tokens) == len(running.tokens):
            sampled = self._draft(tokens, num_drafts, running.request.sampling_params.stop_token_ids)
        names = list(accumulate(tokens, lambda *both: hash(both), initial=hash(running.request.cache_salt)))
        for group, table in enumerate(running.tables if self._ram_ids else ()):
            assert all((block in self._ram_ids) == (group == 0) for block in table if block)
        kv = running.tables[0]
        assert all(self.vram[kv[at // BLOCK]].get(at % BLOCK) == names[at + 1] for at in range(start))
        for at in range(start, end):
            self.vram[kv[at // BLOCK]][at % BLOCK] = names[at + 1]
        num_accepted = max(1, len(sampled))
        if self._is_hybrid:
            ring = self.vram[running.tables[3][0]]
            assert all(ring.get(at % RING) == names[at + 1] for at in range(start - start % GROUP, start))
            ring |= {at % RING: names[at + 1] for at in range(start, end)}
            accepted = [self._advance(running, table, names, num_drafts, num_accepted) for table in running.tables[1:3]]
            for by_request in (step.mamba_prefill_checkpoints or {}).values():
                if name in by_request:
                    offset, block = by_request[name]
                    self.vram[block].update(dict.fromkeys(("state", 0), names[start + offset]))
            running.column, running.num_accepted = (end - 1) // BLOCK, accepted[0]
        running.tokens += sampled
        running.num_computed = end - num_drafts + num_accepted - 1
        return sampled

    def _draft(self, tokens, num_drafts, stops):
        """Adds the drafts to `tokens`. Three in four are right. Returns the sampled tokens."""
        sampled, is_right = [next_token(tokens)], True
        for _ in range(num_drafts):
            is_right &= sampled[-1] % 4 != 0 and (self.drafts_stops or sampled[-1] not in stops)
            tokens.append(sampled[-1] if is_right else 0)
            sampled += [next_token(tokens)] * is_right
        return sampled

    def _advance(self, running, table, names, num_drafts, num_accepted):
        """Returns the number that the next step takes as accepted."""
        vram, start, end = self.vram, running.num_computed, len(names) - 1
        column, first, last = (end - 1) // BLOCK, end - num_drafts, running.num_accepted - 1
        if start:
            state, inputs = vram[table[running.column + last]].get("state"), vram[table[running.column]].get(last)
            assert state == inputs == names[start]
        for offset in range(1 + num_drafts):
            vram[table[column + offset]] = {"state": names[first + offset]}
        vram[table[column]] |= dict(enumerate(names[first:]))
        if (block_end := (first + num_accepted - 1) // BLOCK * BLOCK) >= first:
            vram[table[block_end // BLOCK - 1]] = dict.fromkeys(("state", 0), names[block_end])
            return 1 if block_end // BLOCK - 1 == column else num_accepted
        return num_accepted
