"""What each worker is given to run, and on what. It travels to the workers in vLLM's `additional_config`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from strata_vllm.device.cards import Card

ASSIGNMENTS_KEY = "strata_assignments"


@dataclass(frozen=True)
class AssignedCard:
    card: Card  # `str` of it names it in the log
    cap: int | None
    reserve: int
    device_index: int = 0  # CUDA's, in this worker. Cards made of one GPU share it.

    @property
    def label(self) -> str:
        return self.card.label


@dataclass(frozen=True)
class Assignment:
    """One stage."""

    card: AssignedCard | None  # None with no GPU
    first_layer: int
    end_layer: int
    dense_bytes: int  # of its layers, and of the head and the draft if it is the last
    cpu_threads: int | None = None  # while no other stage runs. None leaves it to a lone worker.
    shared_cpu_threads: int | None = None  # while others do
    ram_budget: int | None = None  # None if all its experts fit. A lone worker finds its own.
    helpers: tuple[AssignedCard, ...] = ()

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.end_layer)

    def describe(self, rank: int) -> str:
        place = f" on {self.card.card}" if self.card else ""
        return f"stage {rank} (layers {self.first_layer}-{self.end_layer - 1}{place})"

    @property
    def visible_devices(self) -> str:
        """For CUDA_VISIBLE_DEVICES. vLLM picks kernels for device 0, so that is the stage's own card."""
        cards = {each.device_index: each.card.index for each in (self.card, *self.helpers) if each}
        return ",".join(str(cards[device]) for device in sorted(cards))


_ADAPTER = TypeAdapter(list[Assignment])


def write_assignments(assignments: Sequence[Assignment]) -> dict[str, Any]:
    """As plain values, since vLLM hashes its configuration as JSON."""
    return {ASSIGNMENTS_KEY: _ADAPTER.dump_python(list(assignments), mode="json")}


def read_assignments(additional_config: Mapping[str, Any]) -> list[Assignment]:
    """In the order of their layers."""
    return _ADAPTER.validate_python(additional_config[ASSIGNMENTS_KEY])
