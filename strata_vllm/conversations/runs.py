"""A restore reads a layer's consecutive spans into one buffer: calls into torch cost more than a small entry's read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from strata_placement.sizes import MIB
from strata_vllm.conversations.entries import SPAN_TOKENS, Damaged, Entries, Span
from strata_vllm.conversations.layers import Layer

RUN_BYTES = 8 * MIB  # of pinned RAM for each reader, and for a moment of VRAM


@dataclass(frozen=True)
class Run:
    layer: Layer
    spans: Sequence[Span]

    @property
    def num_bytes(self) -> int:
        return self.layer.num_bytes(self.spans[-1].end - self.spans[0].first)

    def read(self, entries: Entries, buffer: np.ndarray) -> tuple[int, list[Exception]]:
        """Returns the bytes read and the faults. It goes on past a fault, so that the next save mends them all."""
        num_bytes, faults = 0, list[Exception]()
        for span, part in zip(self.spans, self._parts(buffer), strict=True):
            try:
                entries.read_into(span, self.layer.name, self.layer.form, part.data)
                num_bytes += len(part)
            except FileNotFoundError as missing:
                if self.layer.is_draft:
                    part.fill(0)  # worse drafts, and the same answers
                else:
                    faults.append(missing)
            except Damaged as damage:
                faults.append(damage)
        return num_bytes, faults

    def _parts(self, buffer: np.ndarray) -> list[np.ndarray]:
        return np.split(buffer, [self.layer.num_bytes(span.end - self.spans[0].first) for span in self.spans[:-1]])


def runs_of(layers: Sequence[Layer], spans: Sequence[Span]) -> Iterator[Run]:
    """Runs over the same spans follow one another, since they share their indices."""
    lengths = {layer: max(1, RUN_BYTES // layer.num_bytes(SPAN_TOKENS)) for layer in layers if not layer.is_state}
    for at in range(len(spans)):
        yield from (Run(layer, spans[at : at + length]) for layer, length in lengths.items() if at % length == 0)
    yield from (Run(layer, spans[-1:]) for layer in layers if layer.is_state)
