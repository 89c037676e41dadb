"""Add a collector to the registry behind vLLM's /metrics.

With several API servers, vLLM makes a private registry for the route, so the default one does not serve.
"""

from contextlib import suppress
from typing import Any

from prometheus_client import multiprocess
from prometheus_client.registry import REGISTRY, Collector, CollectorRegistry

from strata_patches.replace import replace


def apply(collector: Collector) -> None:
    with suppress(ValueError):  # a second engine in this process
        REGISTRY.register(collector)

    @replace(multiprocess.MultiProcessCollector, "__init__", expects=("registry",))
    def init(stock: Any, self: Any, registry: CollectorRegistry | None, *args: Any, **kwargs: Any) -> None:
        stock(self, registry, *args, **kwargs)
        if registry and registry is not REGISTRY:
            registry.register(collector)
