"""Made-up prompts that find every kernel a request can need, and measure the memory that a token takes."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheGroup, is_mamba_prefill_checkpoint_valid
from vllm.v1.worker.gpu.warmup import _warmup_block_counter

from strata_placement.estimates import CONTEXT_BYTES, longest_short_prompt
from strata_placement.ledger import SMALLEST_CHUNK
from strata_vllm.drafting import method
from strata_vllm.drafting.guide import DraftNotes
from strata_vllm.engine.elastic_steps import ElasticSteps
from strata_vllm.engine.messages import added_blocks
from strata_vllm.engine.runtime import Runtime, Stock
from strata_vllm.memory.manager import VramManager

MEASURED_TOKENS = 4100  # some of vLLM's kernels change tiles past 4,096
SHORT_TOKENS = 80  # so few that launching takes longer than running
GAPS = 1.2  # torch holds more than its tensors take: measured, 1.10 to 1.15 times
# Triton compiles apart for a count of 1, for multiples of 16, and here for each power of two.
LOGPROB_COUNTS = (0, 1, 2, 4, 8, 15, 16)


class _Piece(NamedTuple):
    """One request's part in a step."""

    num_tokens: int
    context: int = 0
    logprobs: int | None = None
    num_drafts: int = 0  # among its tokens
    is_repeat: bool = False
    saves_state: bool = False  # at its last block's end, for the prefix cache


class _Ran(NamedTuple):
    num_tokens: int = 0
    held_bytes: int = 0  # by torch at its peak, less the buffer for absent experts
    tensor_bytes: int = 0  # likewise
    launch_seconds: float = 0.0


def longest_affordable(memory: VramManager) -> int:
    affordable = memory.prompt_cost.tokens_within(memory.gauge.free_bytes() - memory.reserve)
    return min(MEASURED_TOKENS, max(SMALLEST_CHUNK, affordable), memory.largest_chunk)


def measure(stock: Stock, steps: ElasticSteps, longest: int) -> None:
    memory, driver, kv = steps.card.memory, steps.card.driver, steps.kv
    experts = steps.card.experts
    if stock.is_cuda:  # the first run loads the kernels
        _, short = (run(stock, steps, [_Piece(min(SHORT_TOKENS, longest))]) for _ in range(2))
        if experts.prompt_share and short.num_tokens:
            experts.prompt_share.layer_seconds = short.launch_seconds / experts.cache.num_trunk_layers
    experts.streaming.release_buffer()
    driver.release_torch_cache()
    at_rest, context = driver.torch_bytes(), stock.config.model_config.max_model_len - 1
    driver.peak_torch_bytes()
    tensors_at_rest = driver.peak_tensor_bytes()
    pieces = [_Piece(min(context, longest - at), saves_state=True) for at in range(0, longest, context)]
    if (long := run(stock, steps, pieces)).num_tokens >= 1024:  # in fewer, the fixed costs hide a token's
        needed = max(GAPS * (long.tensor_bytes - tensors_at_rest), long.held_bytes - at_rest - CONTEXT_BYTES, 0)
        memory.prompt_cost = replace(memory.prompt_cost, per_token=int(needed) // long.num_tokens + 1)

    kv.keep_only([])
    steps.execute(SchedulerOutput.make_empty())  # gives the last step's pages back
    kv.range.zero(kv.range.backed)


def every_shape(runtime: Runtime, longest: int) -> list[list[_Piece]]:
    config = runtime.stock.config
    decode, num_requests = _Piece(1, context=40), config.scheduler_config.max_num_seqs
    first_long = longest_short_prompt(runtime.weights.expert_layers[0].num_experts, runtime.host.top_k) + 1
    sizes = [max(1, min(size, longest - num_requests)) for size in (1, 2, 3, 16, 17, 48, 80, 256, 300)]
    most_logprobs = config.model_config.max_logprobs
    # What shares a step with a prompt decides which kernels run. A prompt of one token is taken for a decode.
    leaders = [[decode, decode], [_Piece(1)]]
    if method.is_in_use(config.speculative_config):
        short, long = (_Piece(1 + n, context=40, num_drafts=n) for n in (1, config.num_speculative_tokens))
        leaders += [[short], [long], [short, short], [short, decode], [short, _Piece(1)]]
    past_a_block = _Piece(max(1, min(config.cache_config.block_size + 17, longest - num_requests)), saves_state=True)
    return [
        *([_Piece(size)] for size in sizes),
        *([*leading, _Piece(sizes[4])] for leading in leaders),
        *([*leading, past_a_block] for leading in ([], *leaders[:3], leaders[-1])),
        leaders[-1],
        [_Piece(2, is_repeat=True)],
        *([decode, _Piece(size)] for size in (*sizes[2:], min(max(first_long, 1100), longest - 1))),
        *([decode] * (num_requests - 1) + [_Piece(size)] for size in sizes[2::4]),
        *([_Piece(size, context=2 * config.cache_config.block_size + 2048)] for size in sizes[2::3]),
        *([_Piece(3, logprobs=count)] for count in LOGPROB_COUNTS if count <= most_logprobs or most_logprobs < 0),
    ]


def run(stock: Stock, steps: ElasticSteps, pieces: list[_Piece]) -> _Ran:
    """Run those of the pieces that fit."""
    runner, step, block_ids = stock.runner, SchedulerOutput.make_empty(), itertools.count(1)
    count_blocks, groups = _warmup_block_counter(runner), runner.kv_cache_config.kv_cache_groups
    checkpoints: dict[int, dict[str, tuple[int, int]]] = {}
    for number, piece in enumerate(pieces[: runner.max_num_reqs]):
        length = piece.context + piece.num_tokens
        blocks = tuple(list(itertools.islice(block_ids, count_blocks(length, group))) for group in groups)
        saved = {group: (offset, next(block_ids)) for group, offset in _saved_offsets(piece, groups).items()}
        last_block = max(itertools.chain(*blocks, (block for _, block in saved.values())))
        if last_block >= runner.kv_cache_config.num_blocks or length >= runner.max_model_len:
            break
        name, tokens = f"strata-warm-up-{number}", [0] * length  # one token needs few experts
        for group, place in saved.items():
            checkpoints.setdefault(group, {})[name] = place
        if piece.num_drafts:
            tokens, step.scheduled_spec_decode_tokens[name] = tokens[: piece.context], [0] * piece.num_drafts
        sampling = SamplingParams(temperature=0, logprobs=piece.logprobs, prompt_logprobs=piece.logprobs)
        step.scheduled_new_reqs.append(
            NewRequestData(
                req_id=name, prompt_token_ids=tokens, prefill_token_ids=tokens, num_computed_tokens=piece.context,
                block_ids=blocks, sampling_params=sampling, mm_features=[], pooling_params=None, lora_request=None,
            )
        )  # fmt: skip
        step.num_scheduled_tokens[name] = piece.num_tokens
    step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
    if not step.total_num_scheduled_tokens:
        return _Ran()
    step.mamba_prefill_checkpoints = checkpoints or None
    step.num_spec_tokens_to_schedule = stock.config.num_scheduled_spec_tokens
    # The last step's blocks keep their pages where this one has the same, since moving pages is slow.
    kv, driver = steps.kv, steps.card.driver
    kv.keep_only(added_blocks(step))
    kv.range.zero(kv.range.backed & kv.wanted)
    if stock.speculator and any(piece.is_repeat for piece in pieces):
        stock.speculator.notes = DraftNotes(distances=dict.fromkeys(step.num_scheduled_tokens, 1))
    start = time.perf_counter()
    steps.execute(step)
    launch_seconds = time.perf_counter() - start
    steps.sample(None)
    driver.synchronize()
    buffer_bytes = steps.card.experts.streaming.held_bytes
    held, in_tensors = driver.torch_bytes() - buffer_bytes, driver.peak_tensor_bytes() - buffer_bytes
    ending = SchedulerOutput.make_empty()
    ending.finished_req_ids = set(step.num_scheduled_tokens)
    steps.execute(ending)
    return _Ran(step.total_num_scheduled_tokens, held, in_tensors, launch_seconds)


def _saved_offsets(piece: _Piece, groups: Sequence[KVCacheGroup]) -> dict[int, int]:
    """By group of recurrent layers, after how many of the piece's tokens vLLM's scheduler would have a state saved."""
    offsets, start, end = {}, piece.context, piece.context + piece.num_tokens
    for number, group in enumerate(groups if piece.saves_state else ()):
        alignment = getattr(group.manager_config.params, "prefill_checkpoint_alignment", None)
        place = (end - 1) // group.block_size * group.block_size
        if is_mamba_prefill_checkpoint_valid(start, end, place, group.block_size, alignment):
            offsets[number] = place - start
    return offsets
