"""A problem's figures as arrays, so that those of any run of layers or set of helpers are one look-up."""

from collections.abc import Iterable
from functools import cache, partial

import numpy as np

from strata_placement import estimates
from strata_placement.cards import Card
from strata_placement.cost import calibration
from strata_placement.cost.corrections import Corrections
from strata_placement.cost.hosts import Hosts
from strata_placement.ledger import DECODE_TOKENS, NUM_PARTS, NUM_PLACES
from strata_placement.model import Layer
from strata_placement.problem import Problem


class LayerSums:
    """Running sums over the layers, with the draft block as one more. Entry i covers the layers before i."""

    def __init__(self, problem: Problem) -> None:
        model = problem.model
        layers = [*model.layers, model.draft or Layer()]
        num_draft_layers = model.num_draft_layers if model.draft and model.draft.experts.count else 0
        self.dense_bytes = _running(layer.dense.num_bytes for layer in layers)
        self.dense_weights = _running(layer.dense.count for layer in layers)
        self.expert_bytes = _running(layer.experts.num_bytes for layer in layers)
        self.expert_weights = _running(layer.experts.count for layer in layers)
        self.expert_layers = _running([*(layer.experts.count > 0 for layer in model.layers), num_draft_layers])
        self.token_bytes = _running(layer.token_bytes(problem.options.kv_value_bytes) for layer in layers)
        self.attention_layers = _running(layer.kv_values > 0 for layer in layers)
        self.state_bytes = _running(layer.state_bytes for layer in layers)
        self.window_bytes = _running(layer.window_values * problem.options.kv_value_bytes for layer in layers)
        sizes = np.diff(self.expert_bytes)
        # [first, last]: the buffer that streams the largest layer of experts among these.
        self.prefetch_bytes = np.maximum.accumulate(np.triu(np.tile(sizes, (len(sizes), 1))), axis=1)
        self.prefetch_bytes *= NUM_PLACES / NUM_PARTS


class CardRates:
    """By card: bytes, and bytes, decoded weights or floating-point operations a second."""

    def __init__(self, problem: Problem) -> None:
        gpus = [card.gpu for card in problem.cards]
        self.usable = np.array([float(card.budget - card.reserve) for card in problem.cards])
        self.memory = np.array([gpu.memory_gbps for gpu in gpus]) * 1e9 * calibration.VRAM_EFFICIENCY
        self.flops = np.array([g.sms * g.clock_ghz * 1e9 * calibration.flops_per_cycle(g.capability) for g in gpus])
        self.decode = np.array([gpu.sms * gpu.clock_ghz for gpu in gpus]) * 1e9 * calibration.WEIGHTS_PER_CYCLE
        ram_gbps = [problem.machines[card.node or 0].host.ram_gbps for card in problem.cards]
        self.link = np.minimum([gpu.link_gbps for gpu in gpus], ram_gbps) * 1e9
        self.link *= calibration.LINK_EFFICIENCY
        self.standing_tokens = np.array([_standing_tokens(problem, card) for card in problem.cards], dtype=int)
        self.standing_bytes = np.array([estimates.standing_bytes(problem.model, each) for each in self.standing_tokens])


class HelperPools:
    """By set of helpers. Each holds a part in proportion to its room, and the last to finish sets the pool's pace."""

    def __init__(self, cards: CardRates) -> None:
        num_cards = len(cards.usable)
        is_member = np.arange(1 << num_cards)[:, None] >> np.arange(num_cards) & 1
        rooms = is_member * np.maximum(cards.usable - calibration.HELPER_BYTES, 0)
        self.count = is_member.sum(axis=1)
        self.room = rooms.sum(axis=1)
        self.parts = rooms / np.maximum(self.room, 1)[:, None]
        self.byte_seconds = (self.parts / cards.memory).max(axis=1)
        self.flop_seconds = (self.parts / cards.flops).max(axis=1)
        self.link_byte_seconds = (is_member / cards.link).max(axis=1)  # every helper gets every activation


class Tables:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.layers, self.cards = problem, LayerSums(problem), CardRates(problem)
        self.helpers = HelperPools(self.cards)
        self.corrections = Corrections(problem)
        self.hosts = cache(partial(Hosts, problem))  # by the number of stages
        self.activation_bytes = 2 * problem.model.hidden_size  # of a token, into or out of an expert
        self.residual_bytes = self.activation_bytes * problem.model.num_streams  # between layers


def _standing_tokens(problem: Problem, card: Card) -> int:
    """Where RAM is short, what a card keeps for prompts would send as many experts to the disk."""
    model, machine = problem.model, problem.machines[card.node or 0]
    if not model.has_prompt_graphs or machine.ram_for_experts(1) < model.expert_bytes:
        return DECODE_TOKENS
    room = card.budget - card.reserve - sum(layer.dense.num_bytes for layer in model.layers) - model.head.num_bytes
    return estimates.standing_tokens(model, room, card.gpu.link_gbps)


def _running(values: Iterable[float]) -> np.ndarray:
    return np.cumsum([0.0, *values])
