"""Workers for `--worker-cls` whose stages have helpers, or page their KV, and fail on request as `FaultyStage` does."""

from tests.support.faulty_stages import FaultyStage  # isort: skip

import torch

if torch.cuda.is_available():
    from tests.support.helped_gpu import HelpedGpuWorker

    class Helped(HelpedGpuWorker):
        def read_launch(self):
            """One for each stage. The plan sees no use for them, and gives all to the first."""
            launch = super().read_launch()
            helpers = [helper for stage in launch.stages for helper in stage.helpers]
            dealt = zip(launch.stages, helpers, strict=True)
            stages = tuple(stage.model_copy(update={"helpers": (helper,)}) for stage, helper in dealt)
            return launch.model_copy(update={"stages": stages})

    PagingStage = FaultyStage
else:
    from tests.support.paging_card import ColdPagingWorker
    from tests.support.simulated_card import SimulatedWorker
    from tests.support.simulated_helper import SimulatedHelpedWorker

    class Helped(SimulatedHelpedWorker):
        _run_experts = SimulatedWorker._run_experts  # the lanes' own kernels, which `FaultyStage` leaves out

    class PagingStage(FaultyStage, ColdPagingWorker):
        pass


class HelpedStage(Helped, FaultyStage):
    pass
