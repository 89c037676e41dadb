"""A worker's warm-up, in its order: kernels, a prompt's memory, graphs, the lanes' speeds, and then the caches."""

import gc
from contextlib import nullcontext

import torch
from vllm.logger import init_logger
from vllm.model_executor.warmup.kernel_warmup import kernel_warmup
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu.warmup import warmup_kernels

from strata_patches import capture_collections, dry_graphs, graph_capture, paused_graphs
from strata_vllm.engine.elastic_steps import ElasticSteps
from strata_vllm.engine.runtime import Runtime, Stock
from strata_vllm.engine.steps import Steps
from strata_vllm.engine.summary import log_memory
from strata_vllm.engine.warmup import int8_choice, lanes, prompts
from strata_vllm.engine.warmup.phases import phase
from strata_vllm.engine.warmup.rehearsal import rehearsing

logger = init_logger(f"vllm.{__name__}")


def warm_up(runtime: Runtime, steps: Steps) -> None:
    if isinstance(steps, ElasticSteps):
        _warm_up_card(runtime, steps)
    else:
        logger.warning("No GPU was found, so Strata runs in trial mode on the CPU. Answers are right, but slow.")
    config = runtime.stock.config
    set_random_seed(config.model_config.seed, config.parallel_config.data_parallel_index)  # replicas must sample apart


def _warm_up_card(runtime: Runtime, steps: ElasticSteps) -> None:
    stock, stage, card, experts = runtime.stock, runtime.stage, steps.card, steps.card.experts
    if stock.is_cuda:
        graph_capture.apply(lambda num_tokens, error: _on_capture_failure(steps, num_tokens, error))
        capture_collections.apply()
    experts.is_warming_up = True
    _warm_up_prompts(runtime, steps)
    if stage:
        stage.warm_up()
    if stock.is_cuda:
        _capture(stock)
    experts.is_warming_up = False
    if experts.lane:
        card.driver.synchronize()
        experts.lane.resume()
    paused_graphs.apply(lambda: not steps.may_replay or bool(runtime.pictures and runtime.pictures.are_in_step))
    steps.kv.keep_only([])
    with stage.undisturbed() if stage else nullcontext():
        lanes.measure(runtime, card)
    card.memory.open(runtime.host.ranking)
    if stock.is_cuda:
        stock.worker._maybe_activate_jit_monitor()  # last, since timing the lanes may compile
    log_memory(runtime, card, steps.kv)


@torch.inference_mode()
def _warm_up_prompts(runtime: Runtime, steps: ElasticSteps) -> None:
    stock, longest = runtime.stock, prompts.longest_affordable(steps.card.memory)
    int8_cases, device = int8_choice.list_cases(runtime, steps.card), steps.card.driver.device
    with phase("Finding the kernels that requests need"), rehearsing(runtime):
        for pieces in prompts.every_shape(runtime, longest):
            prompts.run(stock, steps, pieces)
        if stock.is_cuda:
            _rehearse_stock_warm_up(stock)
        int8_choice.rehearse(int8_cases, device)
    runtime.compilers.finish()
    int8_choice.choose(int8_cases, device)
    with phase("Measuring a prompt's memory"):
        prompts.measure(stock, steps, longest)


def _rehearse_stock_warm_up(stock: Stock) -> None:
    """The steps with which vLLM compiles its own kernels, and those that get graphs."""
    if stock.config.kernel_config.enable_jit_warmup:
        kernel_warmup(stock.worker)
        warmup_kernels(stock.runner, stock.worker.execute_model, stock.worker.sample_tokens)
    if not stock.config.model_config.enforce_eager:
        with dry_graphs.run_uncaptured():
            stock.runner.capture_model(profile_only=True)


def _capture(stock: Stock) -> None:
    """vLLM's own warm-up, less what has been rehearsed, and less its last dummy step.

    That step takes the first request slots as it finds them, and a rehearsal has written only the host's half.
    """
    if not stock.config.model_config.enforce_eager:
        with stock.runner.eplb.suppress():
            stock.runner.capture_model()
    gc.unfreeze()  # what has become garbage since the device was opened may hold VRAM
    freeze_gc_heap()


def _on_capture_failure(steps: ElasticSteps, num_tokens: int, error: Exception) -> None:
    logger.warning(
        "%s could not capture the graph for %d tokens, so such steps run without one, more slowly. (%.200s)",
        steps.card.memory.gauge.card, num_tokens, str(error),
    )  # fmt: skip
    steps.forget_partial_step()
    torch.cuda.empty_cache()
