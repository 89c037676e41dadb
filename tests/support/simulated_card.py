"""The GPU worker's memory handling and tiers on a pretended card: interpreted kernels, and the system's own pages."""

from strata_vllm.device.cpu.worker import PatchedCpuWorker  # isort: skip

from strata_kernels.experts import compute
from strata_kernels.matmul.dense import Tiling
from strata_vllm.engine import elastic_worker
from strata_vllm.engine.elastic_worker import ElasticWorker
from strata_vllm.engine.warmup import prompts
from strata_vllm.experts import store
from strata_vllm.experts.cpu_runner import CpuExperts
from strata_vllm.monitoring import monitor
from tests.support.fault_workers import CrowdedCard, Faulty, faults
from tests.support.host_driver import HostDriver, PretendCard, limit_pinning

EVERY_STEP = prompts._steps


class SimulatedWorker(Faulty, ElasticWorker, PatchedCpuWorker):
    def _open_card(self):
        monitor.REPORT_SECONDS = 8.0
        prompts.MEASURED_TOKENS, prompts.LOGPROB_COUNTS = 3, (1,)  # nothing is compiled, and long prompts take minutes
        prompts._steps = self._warm_up_steps
        compute.matvec_tiling = lambda qtype, num_columns: Tiling(128, 4, 4)  # the interpreter pays by the program
        compute.ExpertPass.run_window = compute.ExpertPass.run_lane  # whose programs can be made that large
        self._host_driver = HostDriver(capacity=2 << 30, granule=1 << 16)
        card = PretendCard(self._host_driver)
        card.index += self.rank
        return CrowdedCard(card, faults() / f"crowded-{self.rank}")

    def _warm_up_steps(self, worker, longest):
        """Stages must stay in step through all of them. Alone, they would only take time."""
        return EVERY_STEP(worker, longest)[: None if self.stage else 2]

    def _open_driver(self):
        return self._host_driver


class LittlePinningSimulatedWorker(SimulatedWorker):
    """Its driver pins nothing but the margin, so the tiny model's experts get the smallest ring."""

    def _open_driver(self):
        elastic_worker.PINNED_MARGIN, store.SMALLEST_RING = 4 << 20, 5
        return limit_pinning(self._host_driver, elastic_worker.PINNED_MARGIN)

    def _warm_up_steps(self, worker, longest):
        return EVERY_STEP(worker, longest)[:2]


class QuickSimulatedWorker(SimulatedWorker):
    """Only the memory handling. Interpreting the experts of whole windows would take minutes."""

    def _expert_runner(self):
        super()._expert_runner()
        return CpuExperts(self.host_side.store, self.host_side.team, self.host_side.routers)
