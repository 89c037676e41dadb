"""A simulation: Strata's own scheduler, driven as vLLM's engine drives it, against the times of two stages.

The times are those that benchmarks.overlap.record has saved, or else the cost model's for a rig file.
"""

import argparse
import tempfile
from collections import Counter, deque
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from transformers import GraniteMoeConfig
from vllm.config import CacheConfig, DeviceConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from benchmarks.harness.workload import EDIT_PERIOD
from benchmarks.overlap.stages import Drafter, TwoStages
from benchmarks.overlap.times import StageTimes
from benchmarks.planning.sample_rigs import read_model, write_headers
from strata_placement.errors import PlanError
from strata_placement.options import AUTO_DRAFT_TOKENS, MOST_DRAFT_TOKENS, PlanOptions
from strata_placement.rig import Rig
from strata_placement.rig_file import read_rig
from strata_vllm.drafting import lengths
from strata_vllm.drafting.guide import DraftGuide
from strata_vllm.engine.scheduler import AsyncStrataScheduler
from strata_vllm.spec.launch import KEY, Launch

BLOCK, CONTEXT, VOCAB, PROMPT, REPLY = 800, 8000, 100_000, 1024, 1024  # a block is as long as Flash-Next's
IN_FLIGHT = 3  # steps that vLLM's engine makes ahead, for two stages
TEXTS = [(0.5, 1.0, False), (0.72, 1.0, False), (0.72, 0.93, False), (0.85, 1.0, False), (0.85, 1.0, True)]


def stand_in_model(folder: Path) -> ModelConfig:
    """The scheduler needs only its limits."""
    config = GraniteMoeConfig(
        vocab_size=VOCAB, max_position_embeddings=CONTEXT, architectures=["GraniteMoeForCausalLM"]
    )
    config.save_pretrained(folder)
    return ModelConfig(str(folder), skip_tokenizer_init=True, max_model_len=CONTEXT)


def make_scheduler(model: ModelConfig, most: int, overlaps: bool) -> AsyncStrataScheduler:
    """For two stages of a model with attention and recurrent state."""
    limits = SchedulerConfig(max_model_len=CONTEXT, is_encoder_decoder=False, max_num_batched_tokens=CONTEXT)
    cache = CacheConfig(block_size=BLOCK, enable_prefix_caching=True)
    config = VllmConfig(
        model_config=model, device_config=DeviceConfig("cpu"), cache_config=cache, scheduler_config=limits
    )
    config.cache_config.num_gpu_blocks, config.cache_config.block_size = 100, BLOCK
    config.scheduler_config.async_scheduling, config.parallel_config.pipeline_parallel_size = True, 2
    state = MambaSpec(block_size=BLOCK, shapes=((1,),), dtypes=(torch.float32,))
    layers = (
        FullAttentionManager.layer_config(
            AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.half)
        ),
        MambaManager.layer_config(state, enable_prefix_caching=True, num_speculative_blocks=most),
    )
    groups = [KVCacheGroup.from_layers({str(at): layer}) for at, layer in enumerate(layers)]
    scheduler = AsyncStrataScheduler(config, KVCacheConfig(100, [], groups), StructuredOutputManager(config), BLOCK)
    scheduler.num_spec_tokens = scheduler.num_lookahead_tokens = most
    launch = Launch.model_construct(draft_tokens=None, draft_min_p=0.0)
    drafted = {"num_speculative_tokens": most, "additional_config": {KEY: launch}}
    scheduler.follow(DraftGuide(SimpleNamespace(**vars(config) | drafted)))
    scheduler._ahead.is_possible &= overlaps
    return scheduler


def replay(scheduler: AsyncStrataScheduler, stages: TwoStages, is_edit: bool, num_replies: int) -> float:
    """Tokens a second of decoding, from the server's start. An edit's prompt is its reply, but for a token in 100."""
    clock, in_flight, seconds = SimpleNamespace(now=0.0), deque[tuple](), 0.0
    init_none_hash(sha256)
    hasher = get_request_block_hasher(BLOCK, sha256, 0)
    with mock.patch.object(lengths, "time", SimpleNamespace(monotonic=lambda: clock.now)):
        for number in range(num_replies):
            prompt = list(range(PROMPT))
            reply = [token if is_edit and token % EDIT_PERIOD else PROMPT + token for token in range(REPLY)]
            stages.text, began = prompt + reply, None
            name, sampling = str(number), SamplingParams(max_tokens=REPLY)
            scheduler.add_request(Request(name, prompt, sampling, None, cache_salt=name, block_hasher=hasher))
            while scheduler.has_requests() or in_flight:
                if scheduler.should_schedule():
                    step = scheduler.schedule()
                    in_flight.append((step, *stages.run(step, clock.now)))
                    if len(in_flight) < IN_FLIGHT:
                        continue
                step, output, answered_at = in_flight.popleft()
                clock.now = max(clock.now, answered_at)
                began = clock.now if began is None and any(output.sampled_token_ids) else began
                scheduler.update_from_output(step, output)
            seconds += clock.now - (began or 0)
    return num_replies * (REPLY - 1) / seconds


def compare(model: ModelConfig, times: StageTimes, plain_times: StageTimes, num_replies: int) -> None:
    print(f"A SIMULATION, with times from {times.source}")
    print(f"{'drafts that stand':34}{'tok/s in turn':>14}{'overlapped':>12}{'gain':>7}  most steps")
    for chance, fading, is_edit in TEXTS:
        rates, windows = [], Counter[str]()
        for most, overlaps, own_times in (AUTO_DRAFT_TOKENS, False, plain_times), (MOST_DRAFT_TOKENS, True, times):
            stages = TwoStages(own_times, Drafter(chance, fading, most))
            rates.append(replay(make_scheduler(model, most, overlaps), stages, is_edit, num_replies))
            windows = stages.windows
        text = f"{chance:.0%}" + f", {1 - fading:.0%} fewer at each place" * (fading < 1) + ", in an edit" * is_edit
        print(f"{text:34}{rates[0]:14.1f}{rates[1]:12.1f}{rates[1] / rates[0]:7.2f}  {windows.most_common(1)[0][0]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--times", type=Path, help="from benchmarks.overlap.record")
    source.add_argument("--rig", type=Path, help="such as benchmarks/rigs/equal-pair.toml, for the iq3_s pack")
    parser.add_argument("--replies", type=int, default=12, help=f"of {REPLY} tokens each; default: %(default)s")
    args = parser.parse_args()
    if args.replies < 1:
        parser.error("--replies is at least 1")
    with tempfile.TemporaryDirectory() as folder:
        try:
            times, plain_times = [StageTimes.read(args.times)] * 2 if args.times else _predict(args.rig, Path(folder))
        except (OSError, ValueError, PlanError) as error:
            raise SystemExit(f"error: {error}") from None
        compare(stand_in_model(Path(folder)), times, plain_times, args.replies)


def _predict(path: Path, folder: Path) -> list[StageTimes]:
    """With the overlap and without, each at the cut that suits it."""
    model, rig = read_model(write_headers(folder, "iq3_s")), read_rig(path)
    if not isinstance(rig, Rig):
        raise ValueError("the rig must be one machine")
    options = (
        PlanOptions(max_model_len=32768, max_num_seqs=1, helpers=(), draft_tokens=each)
        for each in (None, AUTO_DRAFT_TOKENS)
    )
    return [StageTimes.predict(model, rig, each) for each in options]


if __name__ == "__main__":
    main()
