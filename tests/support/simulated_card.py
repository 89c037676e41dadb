"""The worker on a pretended card: interpreted kernels, and the system's own pages."""

from strata_vllm.engine.worker import StrataWorker  # isort: skip

from strata_kernels.experts import compute
from strata_kernels.matmul.dense import Tiling
from strata_kernels.matmul.tiles import units_per_tile
from strata_vllm.engine import build
from strata_vllm.engine.warmup import prompts, sequence
from strata_vllm.experts import budgeted_store
from strata_vllm.experts.cpu_runner import CpuExperts
from strata_vllm.monitoring import monitor
from strata_vllm.spec.launch import AssignedCard
from tests.support.fault_workers import CrowdedCard, Faulty, faults
from tests.support.host_driver import HostDriver, PretendCard, limit_pinning

EVERY_SHAPE = prompts.every_shape


class SimulatedWorker(Faulty, StrataWorker):
    helpers = ()

    def read_launch(self):
        """The plan, which saw no GPU, with a card for each stage."""
        launch = super().read_launch()
        cards = {"card": AssignedCard(name="a pretended card", index=0, reserve=700 << 20), "helpers": self.helpers}
        return launch.model_copy(update={"stages": tuple(stage.model_copy(update=cards) for stage in launch.stages)})

    def init_device(self):
        monitor.REPORT_SECONDS = 8.0
        prompts.MEASURED_TOKENS, prompts.LOGPROB_COUNTS = 3, (1,)  # nothing is compiled, and long prompts take minutes
        prompts.every_shape = self._warm_up_shapes
        self._use_quick_kernels()
        self._host_driver = HostDriver(capacity=2 << 30, granule=1 << 16)
        super().init_device()

    def open_card(self, assigned):
        card = PretendCard(self._host_driver)
        card.index += self.rank
        return CrowdedCard(card, faults() / f"crowded-{self.rank}")

    def open_driver(self, device_index):
        return self._host_driver

    def _use_quick_kernels(self):
        # The interpreter pays by the program.
        compute.matvec_tiling = lambda *matrix: Tiling(128, units_per_tile(*matrix, 4), 4)
        compute.ExpertPass.run_window = compute.ExpertPass.run_pairs  # whose programs can be made that large

    def _warm_up_shapes(self, runtime, longest):
        """Stages must stay in step through all of them. Alone, they would only take time."""
        return EVERY_SHAPE(runtime, longest)[: None if runtime.stage else 2]


class LittlePinningSimulatedWorker(SimulatedWorker):
    """Its driver pins nothing but the margin, so the tiny model's experts get the smallest ring."""

    def open_driver(self, device_index):
        build.PINNED_MARGIN, budgeted_store.SMALLEST_RING = 4 << 20, 5
        return limit_pinning(self._host_driver, build.PINNED_MARGIN)

    def _warm_up_shapes(self, runtime, longest):
        return EVERY_SHAPE(runtime, longest)[:2]


class QuickSimulatedWorker(SimulatedWorker):
    """Only the memory handling. Interpreting the experts of whole windows would take minutes."""

    def _run_experts(self):
        host = self.runtime.host
        return build.for_every_layer(self.runtime, CpuExperts(host.store, host.team, host.routers))


class RealDecodeWorker(QuickSimulatedWorker):
    """A step of one token gets the kernel that a card decodes with. Its launches are listed."""

    def _use_quick_kernels(self):
        real, sequence._warm_up_prompts = compute.ExpertPass.run_window, lambda *args: None  # nothing is compiled

        def run_window(*args):
            with (faults() / "windows").open("a") as launches:
                print("launched", file=launches)
            real(*args)

        compute.ExpertPass.run_window = run_window

    def _run_experts(self):
        real, quick = self.runtime.weights.run_experts, super()._run_experts()
        return lambda layer, x, *routing: (real if len(x) == 1 else quick)(layer, x, *routing)
