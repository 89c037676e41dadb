"""GPU workers for `--worker-cls` whose host is late on request. One has a driver that pins 512 MiB, as WSL2's may."""

from strata_placement.sizes import MIB
from strata_vllm.engine.worker import StrataWorker
from tests.support.fault_workers import LateHost
from tests.support.host_driver import limit_pinning


class LateWorker(LateHost, StrataWorker):
    pass


class LittlePinningWorker(LateWorker):
    def open_driver(self, device_index):
        return limit_pinning(super().open_driver(device_index), 512 * MIB)
