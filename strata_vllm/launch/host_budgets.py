"""How much of the host's RAM and cores the experts get."""

import psutil

from strata_placement.cost.calibration import BUSY_CORES, MOST_THREADS, RAM_MARGIN, RAM_MARGIN_SHARE
from strata_vllm.device import machine
from strata_vllm.launch.settings import Settings
from strata_vllm.models.common.checkpoint import Checkpoint


def ram_budget(checkpoint: Checkpoint, settings: Settings, other_bytes: int = 0) -> int | None:
    """For weights in RAM. None if every expert fits. `other_bytes` will be taken besides, outside the budget."""
    config = checkpoint.config
    needed = checkpoint.expert_bytes + 2 * config["hidden_size"] * config.get("vocab_size", 0)
    if settings.ram is not None:
        return settings.ram if settings.ram < needed else None
    if checkpoint.gguf and machine.is_in_ram(checkpoint.gguf_paths):
        return None
    budget = spare_ram() - other_bytes
    return max(0, budget) if budget < needed else None


def spare_ram() -> int:
    """With a margin: pinned pages can be neither swapped nor dropped, and the engine has yet to grow."""
    return machine.available_ram() - max(RAM_MARGIN, int(psutil.virtual_memory().total * RAM_MARGIN_SHARE))


def default_threads(has_gpu: bool) -> int:
    """Beside a GPU, the engine and the API server keep a core each, since the lane's threads spin."""
    return min(MOST_THREADS, max(1, machine.allowed_threads() - BUSY_CORES * has_gpu))
