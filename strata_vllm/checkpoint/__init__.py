"""From the MODEL argument to checked files on this machine."""

from strata_vllm.checkpoint.description import Checkpoint
from strata_vllm.checkpoint.locate import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
