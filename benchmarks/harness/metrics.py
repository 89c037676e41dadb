"""Reading a server's /metrics."""

import time
from collections.abc import Callable

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


def scrape(url: str) -> list[Sample]:
    text = httpx.get(f"{url}/metrics", trust_env=False, timeout=30).text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def metric(url: str, name: str, **labels: str) -> float:
    """The sum of the samples that have these labels."""
    values = [sample.value for sample in scrape(url) if sample.name == name and labels.items() <= sample.labels.items()]
    if not values:
        raise LookupError(f"{url}/metrics has no {name} with {labels}")
    return sum(values)


def wait_until(condition: Callable[[], object], seconds: float = 60) -> float:
    """Returns how long it took."""
    start = time.monotonic()
    while not condition():
        if time.monotonic() - start > seconds:
            raise TimeoutError(f"The condition did not hold within {seconds:g} s.")
        time.sleep(0.1)
    return time.monotonic() - start
