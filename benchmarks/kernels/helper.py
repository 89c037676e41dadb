"""Times layers of Flash-Next's experts with a helper card and without. Needs a GPU, but no model and no server.

Routing is the synthetic pack's. In decode, a copy stands in for the dense work between two layers.
"""

import argparse
import time

import numpy as np
import torch

from benchmarks.pack.spec import HIDDEN, TOP_K, WIDTH, PackSpec
from benchmarks.pack.walk import Walk, router
from strata_kernels.cache.lookup import Counter
from strata_kernels.experts.compute import ExpertShape
from strata_kernels.helper.tables import HelperCounter
from strata_kernels.quants.types import BY_NAME
from strata_placement.cards import OLDEST_WITH_BFLOAT16
from strata_placement.sizes import MIB
from strata_vllm.device.driver import Driver
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.engine.helper_cards import sizes_for
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.host import HostExperts
from strata_vllm.experts.lanes.helper.card import Helper
from strata_vllm.experts.lanes.helper.speeds import measure_helper, seconds_each
from strata_vllm.experts.store import ExpertStore

PROMPTS, STEPS, DECODE_TOKENS = (256, 2048, 8192), 400, 16


def routes_of(spec: PackSpec, num_tokens: int) -> torch.Tensor:
    """int32 [layers, tokens, top_k]"""
    x = torch.from_numpy(Walk(spec).embed(np.arange(1000, 1000 + num_tokens))).float().cuda()
    routers = (torch.from_numpy(router(spec, layer)).float().cuda() for layer in range(spec.layers))
    return torch.stack([(x @ each.T).topk(TOP_K).indices for each in routers]).int()


class Layers:
    def __init__(self, driver: Driver, store: ExpertStore, args: argparse.Namespace, is_helped: bool) -> None:
        shape, self._driver = store.layers[0].shape, driver
        model_bytes = len(store.layers) * store.num_experts * shape.num_bytes
        cache, helpers = ExpertCache(driver, store), []
        cache.grow_to(int(args.stage_share * model_bytes))
        cache.start_from()
        if is_helped:
            has_bfloat16 = torch.cuda.get_device_capability(args.helper) >= OLDEST_WITH_BFLOAT16
            dtype = torch.bfloat16 if has_bfloat16 and not args.float16 else torch.float16
            other, sizes = Driver(torch.device("cuda", args.helper)), sizes_for(TOP_K, DECODE_TOKENS, max(PROMPTS))
            driver.enter_thread()
            helpers.append(helper := Helper(other, cache, HostMemory(driver), dtype, sizes))
            speeds = measure_helper(helper, driver, None, 0, torch.bfloat16)
            print(speeds)
            helper.set_speeds(shape, speeds, args.dense_us / 1e6)
            with helper.on_card():
                helper.cache.grow_to(int(args.helper_share * model_bytes))
                helper.cache.warm()
        self.runner = GpuExperts(driver, cache, TOP_K, DECODE_TOKENS, helpers=helpers)
        dense = torch.empty(2, 1024 * MIB, dtype=torch.uint8, device="cuda")
        size = int(dense.shape[1] * args.dense_us / 1e6 / seconds_each(driver, lambda _: dense[0].copy_(dense[1])))
        self._dense = dense[:, : size // 256 * 256]

    def time_decode(self, routes: torch.Tensor, window: int) -> str:
        ids = routes[:, :window].clone()
        x, weights = self._inputs(window)

        def step() -> None:
            for layer in range(len(ids)):
                self._dense[0].copy_(self._dense[1])
                self.runner(layer, x, ids[layer], weights)

        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        for first in (0, STEPS):  # the first round warms the caches
            before, start = self._counts(), time.perf_counter()
            for at in range(first, first + STEPS):
                ids.copy_(routes[:, at * window :][:, :window])
                graph.replay()
            self._driver.synchronize()
        return self._describe(time.perf_counter() - start, before, STEPS * len(ids))

    def time_prompt(self, routes: torch.Tensor) -> str:
        x, weights = self._inputs(len(routes[0]) // 2)
        for ids in routes.chunk(2, dim=1):  # the first compiles
            before, start = self._counts(), time.perf_counter()
            for layer in range(len(ids)):
                self.runner(layer, x, ids[layer], weights)
            self._driver.synchronize()
        return self._describe(time.perf_counter() - start, before, len(routes))

    def _inputs(self, num_tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        x = torch.randn(num_tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")
        return x, torch.rand(num_tokens, TOP_K, device="cuda")

    def _counts(self) -> np.ndarray:
        ours = self.runner.cache.counters.tolist()
        counts = [ours[Counter.FETCHED] + ours[Counter.STREAMED], 0, 0, 0]
        for helper in self.runner.helpers.members:
            theirs = helper.cache.counters.tolist()
            counts[1:] = theirs[HelperCounter.TAKEN], theirs[HelperCounter.DECLINED], int(helper.stopwatch[1])
        return np.array(counts)

    def _describe(self, seconds: float, before: np.ndarray, num_layers: int) -> str:
        missed, taken, declined, waited = (self._counts() - before) / num_layers
        helped = (
            f", {taken:.2f} helped, {declined:.2f} declined, {waited / 1e3:.0f} us waited" if taken + declined else ""
        )
        return f"{1e6 * seconds / num_layers:.0f} us a layer; pairs: {missed:.2f} missed{helped}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--helper", type=int, default=0, help="its CUDA device; the stage's is 0 (default: the same)")
    parser.add_argument("--layers", type=int, default=12, help="each pins 1.5 GiB")
    parser.add_argument("--stage-share", type=float, default=0.08, help="of the experts")
    parser.add_argument("--helper-share", type=float, default=0.12)
    parser.add_argument("--dense-us", type=float, default=120)
    parser.add_argument("--float16", action="store_true", help="compute as a card with no bfloat16 does")
    args = parser.parse_args()

    spec, driver = PackSpec(layers=args.layers), Driver(torch.device("cuda:0"))
    shape, host = ExpertShape(HIDDEN, WIDTH, BY_NAME["Q4_K"], BY_NAME["Q4_K"], BY_NAME["Q5_1"]), HostMemory(driver)
    store = ExpertStore([HostExperts(shape, spec.experts).allocate(host) for _ in range(spec.layers)], host)
    routes = routes_of(spec, 2 * max(PROMPTS))
    for is_helped in (False, True):
        print("With the helper:" if is_helped else "The stage alone:")
        layers = Layers(driver, store, args, is_helped)
        for window in (1, 4):
            print(f"  decode of {window}: {layers.time_decode(routes, window)}")
        for num_tokens in PROMPTS:
            print(f"  prompt of {num_tokens}: {layers.time_prompt(routes[:, : 2 * num_tokens])}")
        layers.runner.cache.shrink_to(0)


if __name__ == "__main__":
    main()
