"""GPU workers for `--worker-cls` whose host is late on request. One has a driver that pins 512 MiB, as WSL2's may."""

from strata_placement.sizes import MIB
from strata_vllm.engine.gpu_worker import GpuWorker
from tests.support.fault_workers import LateHost
from tests.support.host_driver import limit_pinning


class LateWorker(LateHost, GpuWorker):
    pass


class LittlePinningWorker(LateWorker):
    def _open_driver(self):
        return limit_pinning(super()._open_driver(), 512 * MIB)
