"""The worker with no GPU."""

# isort: off
from vllm.v1.worker.cpu_worker import CPUWorker  # first: it stands in for CUDA's streams and events
# isort: on

from collections.abc import Iterator
from typing import Any

from vllm.logger import init_logger

from strata_patches import (
    cpu_delta_net,
    cpu_linear,
    cpu_memory_binding,
    cpu_top_k,
    interpreter_bf16,
    interpreter_builtins,
)
from strata_placement.sizes import format_size
from strata_vllm.device.cpu import delta_net
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.engine.base_worker import StrataWorker
from strata_vllm.experts.cpu_runner import CpuExperts
from strata_vllm.models.common.checkpoint import Checkpoint
from strata_vllm.spec import metrics
from strata_vllm.spec.metrics import Sample

logger = init_logger(f"vllm.{__name__}")


class PatchedCpuWorker(CPUWorker):
    """vLLM's CPU worker, able to run from the CUDA wheel."""

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        cpu_memory_binding.apply()
        cpu_linear.apply()
        cpu_top_k.apply()
        interpreter_bf16.apply()
        interpreter_builtins.apply()
        cpu_delta_net.apply(delta_net.run_layer)
        if vllm_config.model_config.hf_text_config.model_type.startswith("qwen4_exp"):
            from strata_patches import cpu_sparse_attention

            cpu_sparse_attention.apply()
        super().__init__(vllm_config, *args, **kwargs)

    def _should_warm_up_model(self) -> bool:
        return False  # nothing is compiled


class CpuWorker(StrataWorker, PatchedCpuWorker):
    has_card = False
    _experts: CpuExperts

    def determine_available_memory(self) -> int:
        context, num_requests = self.model_config.max_model_len, self.scheduler_config.max_num_seqs
        num_bytes = self.conversation_bytes(self.weights.checkpoint, context)
        logger.info("%d requests share %s tokens, in %s of RAM.", num_requests, f"{context:,}", format_size(num_bytes))
        return num_bytes

    def compile_or_warm_up_model(self) -> Any:
        logger.warning("No GPU was found, so Strata runs in trial mode on the CPU. Answers are right, but slow.")
        self.monitor = self._start_monitor(self)
        self.host_side.keep_saving_profile(self._experts.uses.copy)
        return super().compile_or_warm_up_model()

    def samples(self) -> Iterator[Sample]:
        yield metrics.ROUTED.sample(self._experts.num_pairs, source="cpu")
        yield from metrics.host_samples(self.host_side.store, self.weights.host)
        context, num_requests = self.model_config.max_model_len, self.scheduler_config.max_num_seqs
        yield metrics.PLAN.sample(1, device="cpu", max_model_len=str(context), max_requests=str(num_requests))

    def progress(self) -> int:
        return self._experts.num_pairs

    def describe_stall(self) -> str:
        return "It is waiting for the CPU: there is no GPU. Try a shorter prompt or a smaller model."

    def _other_ram_bytes(self, checkpoint: Checkpoint) -> int:
        return checkpoint.dense_bytes + self.conversation_bytes(checkpoint, self.model_config.max_model_len)

    def _host_memory(self) -> HostMemory:
        return HostMemory(None)

    def _expert_runner(self) -> CpuExperts:
        assert self.host_side.team is not None
        self._experts = CpuExperts(self.host_side.store, self.host_side.team, self.host_side.routers)
        return self._experts
