"""A memory manager on a pretended card of 1 GiB, with 640 MiB of experts and 100 KV blocks."""

from types import SimpleNamespace

from strata_kernels.experts.compute import ExpertShape
from strata_kernels.quants.types import F16
from strata_placement.ledger import PromptCost
from strata_placement.sizes import GIB, MIB
from strata_vllm.device.gauge import Gauge
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.host import HostExperts
from strata_vllm.experts.store import ExpertStore
from strata_vllm.memory import manager
from strata_vllm.memory.kv_pages import KvPages
from tests.support.host_driver import HostDriver, PretendCard

RESERVE, BLOCK = 352 * MIB, 3 * MIB


def make_card(cap=None, capacity=GIB, reserve=RESERVE, top_k=16, standing_tokens=0):
    driver = HostDriver(capacity)
    driver.upload = driver.move = lambda copies: None  # only sizes matter here
    card, shape = PretendCard(driver), ExpertShape(1024, 512, F16, F16, F16)
    layers = [HostExperts(shape, 16).allocate(HostMemory(driver)) for _ in range(14)]
    cache = ExpertCache(driver, ExpertStore(layers, HostMemory(driver)))
    experts = GpuExperts(driver, cache, top_k, 16, standing_tokens=standing_tokens)
    cost = PromptCost(64 * MIB, 32 * 1024)
    memory = manager.VramManager(driver, Gauge(card, cap, None), experts, reserve, cost, 32768, helpers=())
    tensor = SimpleNamespace(size=100 * BLOCK, block_stride=BLOCK)
    memory.admit(KvPages(driver, SimpleNamespace(kv_cache_tensors=[tensor], num_blocks=100), layers_outermost=False))
    return SimpleNamespace(driver=driver, card=card, cache=experts.cache, memory=memory)
