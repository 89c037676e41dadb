"""Times Strata's kernels at Flash-Next's shapes, beside the card's own ceilings. Needs a GPU and no model."""

import argparse
import statistics
from collections.abc import Callable

import torch
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

from benchmarks.kernels import int8
from strata_kernels.cache.fetch import fetch
from strata_kernels.cache.lookup import Mode
from strata_kernels.experts import grouping
from strata_kernels.experts.compute import ExpertPass, ExpertShape
from strata_kernels.experts.routing import route
from strata_kernels.matmul import dense
from strata_kernels.matmul.hyper_connection import Projections, mix_streams
from strata_kernels.quants.types import BF16, BY_NAME, QuantType
from strata_vllm.device.driver import Driver
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.host import HostExperts
from strata_vllm.experts.store import ExpertStore

HIDDEN, WIDTH, EXPERTS, TOP_K, VOCAB = 2560, 640, 512, 10, 248320
STREAMS, RANK = 4, 320
EXPERT_TYPES = (("IQ3_XXS", "IQ4_NL"), ("IQ2_S", "Q2_0"), ("NVFP4", "NVFP4"), ("FP8_128", "FP8_128"), ("Q4_K", "Q5_1"))
ROTATED_BYTES = 1 << 30  # many times any L2
WINDOW_TOKENS, PREFILL_TOKENS = 4, 8192


def seconds_each(run: Callable[[int], object], count: int) -> float:
    """The median time of `run(i)`, from replays of a graph that holds `count` of them."""
    run(0)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for i in range(count):
            run(i)
    times = []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / count)
    return statistics.median(times)


def random_ids(num_tokens: int) -> torch.Tensor:
    """Each run of four tokens shares some experts, as in a window of drafts: about 27 of its 40 are distinct."""
    shared = torch.randn(-(-num_tokens // 4), EXPERTS, device="cuda").repeat_interleave(4, 0)[:num_tokens]
    return (1.5 * shared + torch.randn_like(shared)).topk(TOP_K).indices.int()


def time_dense(weights: torch.Tensor, qtype: QuantType, num_rows: int, num_columns: int, num_tokens: int) -> float:
    size = qtype.num_bytes(num_rows * num_columns)
    x = torch.randn(num_tokens, num_columns, dtype=torch.bfloat16, device="cuda")
    out, copies = x.new_empty(num_tokens, num_rows), min(32, len(weights) // size)

    def run(i: int) -> None:
        dense.linear(dense.PackedMatrix(weights.data_ptr() + i * size, qtype, num_rows, num_columns), x, out)

    return seconds_each(run, copies)


def time_experts(weights: torch.Tensor, shape: ExpertShape, num_tokens: int) -> float:
    starts = weights.data_ptr() + torch.arange(EXPERTS) % (len(weights) // shape.num_bytes) * shape.num_bytes
    addresses = (starts + torch.tensor([0, *shape.matrix_bytes[:2]]).cumsum(0)[:, None]).cuda()
    x = torch.randn(num_tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")
    steps = [random_ids(num_tokens) for _ in range(32 if num_tokens <= 64 else 1)]
    groups = [grouping.group_pairs(ids, EXPERTS, 32) for ids in steps]

    def run(i: int) -> None:
        work = ExpertPass(shape, x, steps[i], addresses)
        if num_tokens <= 64:
            work.run_decode(groups[i], groups[i].listed)
        else:
            work.run_range(grouping.group_pairs(steps[i], EXPERTS, 32 if num_tokens < 1024 else 128), range(EXPERTS))

    return seconds_each(run, len(steps))


def time_small_layers(weights: torch.Tensor) -> tuple[float, float]:
    """For a window: a hyper-connection's projections, and a router with its choice."""
    streams = torch.randn(WINDOW_TOKENS, STREAMS * HIDDEN, dtype=torch.bfloat16, device="cuda")
    x, wide = streams[:, :HIDDEN].contiguous(), STREAMS * HIDDEN

    def matrix(number: int, *shape: int) -> dense.PackedMatrix:
        return dense.PackedMatrix(weights.data_ptr() + number * 2 * wide * RANK, BF16, *shape)

    def mix(i: int) -> None:
        down, inject, up = matrix(3 * i, RANK, wide), matrix(3 * i + 1, STREAMS, wide), matrix(3 * i + 2, wide, RANK)
        mix_streams(streams, Projections(down, inject, up, STREAMS))

    def choose(i: int) -> None:
        route(x, matrix(2 * i, EXPERTS, HIDDEN), matrix(2 * i + 1, 1, HIDDEN), TOP_K, True, None)

    return seconds_each(mix, 32), seconds_each(choose, 64)


def time_stock_experts(num_tokens: int) -> float:
    """vLLM's fused MoE, on 5 GB of BF16 weights."""
    shapes = (num_tokens, HIDDEN), (EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    x, gate_and_up, down = (torch.randn(shape, dtype=torch.bfloat16, device="cuda").div_(32) for shape in shapes)
    ids, weights = random_ids(num_tokens), torch.rand(num_tokens, TOP_K, device="cuda")
    return seconds_each(lambda _: fused_experts(x, gate_and_up, down, weights, ids), 1)


def make_cache(shape: ExpertShape, num_slots: int) -> tuple[Driver, HostMemory, ExpertCache]:
    driver = Driver(torch.device("cuda:0"))
    host = HostMemory(driver)
    store = ExpertStore([HostExperts(shape, EXPERTS).allocate(host)], host)
    cache = ExpertCache(driver, store, num_slots * shape.num_bytes)
    cache.grow_to(ROTATED_BYTES)
    return driver, host, cache


def time_look_up(cache: ExpertCache, num_tokens: int) -> float:
    """With nearly every expert a miss that evicts another, and no fetch."""
    steps = [random_ids(num_tokens) for _ in range(32)]
    return seconds_each(lambda i: cache.lookups[0].place(steps[i], Mode.DECODE), len(steps))


def time_misses(cache: ExpertCache, num_misses: int) -> float:
    """A look-up and its fetch, with the other experts of the step resident."""
    steps = torch.arange(TOP_K, dtype=torch.int32, device="cuda").repeat(32, 1, 1)
    steps[:, 0, :num_misses] = TOP_K + torch.arange(32 * num_misses).view(32, num_misses)
    lookup = cache.lookups[0]

    def run(i: int) -> None:
        lookup.place(steps[i], Mode.DECODE)
        fetch(lookup, lookup.placement.fetches)

    return seconds_each(run, len(steps))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    weights = torch.randint(256, (ROTATED_BYTES,), dtype=torch.uint8, device="cuda")
    other, pinned = torch.empty_like(weights), torch.empty(ROTATED_BYTES // 4, dtype=torch.uint8, pin_memory=True)
    source, target = weights.view(torch.int32), other.view(torch.int32)
    memory = 2 * len(weights) / seconds_each(lambda _: torch.neg(source, out=target), 4)  # a graph's copies are slower
    link = len(pinned) / seconds_each(lambda _: other[: len(pinned)].copy_(pinned, non_blocking=True), 2)
    print(f"{torch.cuda.get_device_name()}: memory {memory / 1e9:.0f} GB/s, link {link / 1e9:.1f} GB/s")

    for qtype in map(BY_NAME.__getitem__, ("Q8_0", "Q4_K", "Q6_K")):
        for rows, columns in ((VOCAB, HIDDEN), (16384, HIDDEN), (HIDDEN, 6144)):
            one, four = (time_dense(weights, qtype, rows, columns, num_tokens) for num_tokens in (1, 4))
            share = qtype.num_bytes(rows * columns) / one / memory
            times = f"{one * 1e6:.1f} us, {share:.0%} of memory; 4 tokens {four * 1e6:.1f} us"
            print(f"dense {qtype.name} {rows}x{columns}: {times}")
    print(
        "a hyper-connection {:.1f} us; a router {:.1f} us".format(*(1e6 * each for each in time_small_layers(weights)))
    )
    stock = time_stock_experts(PREFILL_TOKENS)
    distinct = statistics.mean(len(random_ids(WINDOW_TOKENS).unique()) for _ in range(256))
    print(f"vLLM's BF16 experts: {PREFILL_TOKENS} tokens {stock * 1e6:.0f} us")
    for gate, down in EXPERT_TYPES:
        shape = ExpertShape(HIDDEN, WIDTH, BY_NAME[gate], BY_NAME[gate], BY_NAME[down])
        seconds = {n: time_experts(weights, shape, n) for n in (1, WINDOW_TOKENS, 16, 256, PREFILL_TOKENS)}
        print(f"experts {gate} and {down}: {', '.join(f'{n} tokens {s * 1e6:.0f} us' for n, s in seconds.items())}")
        share = distinct * shape.num_bytes / seconds[WINDOW_TOKENS] / memory
        print(f"  a window at {share:.0%} of memory; prefill at {stock / seconds[PREFILL_TOKENS]:.0%} of vLLM's speed")
    for case in (*int8.SWEPT, *int8.OTHERS):
        int8.report(case)
    cache = make_cache(shape, num_slots=TOP_K)[2]
    none, one, eight = (time_misses(cache, num_misses) for num_misses in (0, 1, 8))
    share = 8 * shape.num_bytes / eight / link
    print(f"look-up and fetch: no miss {none * 1e6:.1f} us, one {one * 1e6:.1f} us, eight at {share:.0%} of the link")
    cache = make_cache(shape, num_slots=EXPERTS // 2)[2]
    print(f"look-up and eviction: {', '.join(f'{n} tokens {time_look_up(cache, n) * 1e6:.0f} us' for n in (1, 4, 64))}")


if __name__ == "__main__":
    main()
