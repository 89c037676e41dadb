"""A short prompt's missed experts cross the link in rounds, each while the one before it is computed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from strata_kernels.cache.fetch import fetch
from strata_kernels.cache.lookup import LayerLookup
from strata_kernels.cache.rounds import Line
from strata_kernels.experts.compute import ExpertPass
from strata_vllm.device.driver import Copies, list_copies
from strata_vllm.experts.lanes.uploads import Uploads

Bring = Callable[[int], None]  # queues a round's copies on the current stream


def by_kernel(lookup: LayerLookup, line: Line) -> tuple[Bring, int]:
    """With the number of rounds. The host learns nothing, so this can be captured."""
    return lambda number: fetch(lookup, line.rounds[number]), len(line.rounds)


def by_host(uploads: Uploads, layer: int, lookup: LayerLookup, line: Line) -> tuple[Bring, int]:
    """For experts that the card cannot all read at once. It waits for the look-up."""
    rounds, targets = line.rounds.cpu().numpy(), lookup.placement.addresses.cpu().numpy()

    def copies(experts: np.ndarray, sources: np.ndarray) -> Copies:
        return list_copies(targets[:, experts], sources[:, experts], np.array(lookup.matrix_bytes)[:, None])

    def bring(number: int) -> None:
        uploads.queue(layer, rounds[number, 1 : 1 + rounds[number, 0]], copies)

    return bring, max(1, int(np.count_nonzero(rounds[:, 0])))


def run_rounds(work: ExpertPass, line: Line, size: int, bring: Bring, num_rounds: int, link: Any) -> None:
    """The hits first. It ends with `link` joined."""
    streams, places = torch.get_device_module(line.ids.device), range(len(line.places))
    main, misses = streams.current_stream(), line.misses
    link.wait_stream(main)
    with streams.stream(link):
        bring(0)
    work.run_range(line.hits, places)
    for number in range(num_rounds):
        if is_followed := number + 1 < num_rounds:
            link.wait_stream(main)  # the next round lands where the last one is read
        main.wait_stream(link)
        if is_followed:
            with streams.stream(link):
                bring(number + 1)
        work.run_range(misses, places[number * size : (number + 1) * size])
