"""For a worker with a helper: the stage has five slots, whatever `--strata-cache` gives each card."""

from strata_vllm.engine import build
from strata_vllm.experts.cache import ExpertCache


def keep_stage_small():
    build.ExpertCache = lambda driver, store, limit, layers: ExpertCache(driver, store, 256 << 10, layers)
