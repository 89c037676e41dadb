"""The weights that decide which token comes next and which experts it visits."""

import math

import numpy as np

from benchmarks.pack.blocks import dequantize, nbytes, pool, stream
from benchmarks.pack.spec import HIDDEN, PACKS, PackSpec

RESIDUAL = 32.0  # embedding RMS; large, so that small branch outputs need no tiny block scales
FRESH = 0.245  # share of the embedding's variance that is new at every token
HOLDS = {1 << 30: 0.13, 640: 0.35, 8: 0.275}  # the rest: tokens a value lasts -> share
TRUNK, HEAD_SD = 1536, 0.02  # the trunk's head reads dimensions below TRUNK, the MTP head the others


class Walk:
    """Embedding and head that send token t to t + 1.

    Each embedding dimension holds a random value for a run of ids (for ever: popularity; for a
    while: locality). On top lies the next token's head row, which is new at every id. Ids half a
    vocabulary apart are twins with the same held values. A wrong draft is the right token's twin,
    so it is routed like another word in the same context.
    """

    def __init__(self, spec: PackSpec) -> None:
        rng, kind, self.vocab = stream(spec.seed, "walk"), PACKS[spec.pack][1], spec.vocab
        counts = [math.ceil(HIDDEN * share / (1 - FRESH)) for share in HOLDS.values()]
        self.hold = rng.permutation(np.repeat(list(HOLDS), counts)[:HIDDEN])
        self.phase = rng.integers(self.hold << 20)
        self.noise = rng.standard_normal(1 << 21, np.float32)
        self.next = np.arange(1, self.vocab + 1) % self.vocab
        wrong = stream(spec.seed, "draft").random(self.vocab) >= spec.acceptance
        self.draft = (self.next + wrong * (self.vocab // 2)) % self.vocab
        # A head row is ten random runs of 256 weights, so it can have any quant type.
        size = nbytes(kind, 256)
        self.runs = pool(spec.seed, kind, HEAD_SD).ravel()[: size << 15].reshape(-1, size)
        self.values = dequantize(self.runs, kind)
        self.values /= np.sqrt(np.mean(self.values**2, axis=1, keepdims=True))
        self.picks = rng.integers(len(self.runs), size=(self.vocab, HIDDEN // 256))

    def embed(self, ids: np.ndarray) -> np.ndarray:
        cut = TRUNK // 256
        picks = np.hstack([self.picks[self.next[ids], :cut], self.picks[self.draft[ids], cut:]])
        held = self.noise[(ids[:, None] % (self.vocab // 2) + self.phase) // self.hold]
        fresh = self.values[picks].reshape(-1, HIDDEN)
        return RESIDUAL * (math.sqrt(FRESH) * fresh + math.sqrt(1 - FRESH) * held)


def router(spec: PackSpec, layer: int) -> np.ndarray:
    return stream(spec.seed, f"router {layer}").standard_normal((spec.experts, HIDDEN), "f4") / math.sqrt(HIDDEN)
