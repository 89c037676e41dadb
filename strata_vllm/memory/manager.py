"""Shares a card's VRAM out. The expert cache has whatever prompts, conversations and other programs leave."""

import math
import threading
import time
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from vllm.logger import init_logger

from strata_placement.ledger import SLACK_BYTES, SMALLEST_CHUNK, Headroom, Ledger, PromptCost, choose_chunk
from strata_placement.sizes import MIB, format_size
from strata_vllm.device.driver import Driver
from strata_vllm.device.gauge import Gauge
from strata_vllm.device.pages import PagedRange
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.pools import PAGE_BYTES
from strata_vllm.experts.tiers import Tiers
from strata_vllm.memory.helper import HelperMemory
from strata_vllm.memory.kv_pages import KvPages
from strata_vllm.memory.low_warning import LowWarning
from strata_vllm.memory.token_buffers import STANDING_REQUESTS

logger = init_logger(f"vllm.{__name__}")

CAUTION_SECONDS = 10.0  # after running out of memory, for which more is kept free
LONGEST_DOUBT_SECONDS = 600.0  # for which memory that the card keeps refusing is not asked for again
IDLE_SECONDS = 3.0  # for which the next request may take over the last one's pages. New slots would stay empty.


class Tenant(Protocol):
    """What holds pages beside the expert cache, which has all that the tenants and a prompt's loan leave."""

    range: PagedRange  # what it holds
    row_bytes: int  # what each of a step's tokens adds to that

    def pages_for(self, num_tokens: int, has_prompt: bool) -> set[int]:
        """What it needs for a step. It gives up the rest."""


class VramManager:
    """Hold `lock` while launching a step and while calling any method."""

    def __init__(
        self,
        driver: Driver,
        gauge: Gauge,
        experts: GpuExperts,
        reserve: int,
        prompt_cost: PromptCost,
        largest_chunk: int,
        helpers: Sequence[HelperMemory],
    ) -> None:
        self.lock = threading.RLock()
        self.gauge, self.reserve = gauge, reserve
        self.prompt_cost, self.largest_chunk = prompt_cost, largest_chunk
        self.helpers, self._tenants = helpers, list[Tenant]()
        self.is_open = False  # whether the cache may have pages: not before every graph is captured
        self.chunk = largest_chunk
        self.headroom: Headroom | None = None  # once it is open
        self.lent_tokens = self.lent_bytes = 0
        self.pages_lent = self.pages_shed = self.num_out_of_memory = self.free_at_request = 0
        self._driver, self._experts, self._cache = driver, experts, experts.cache
        self.tiers, self._logged_chunk = Tiers(driver, experts), largest_chunk
        self._torch_at_rest = driver.torch_bytes()
        self._logprob_bytes = self._caution_bytes = self._tower_bytes = 0
        self._had_prompt, self._idle_since = False, math.inf
        self._cautious_until, self._warning = 0.0, LowWarning(gauge.card)
        self._unusable_bytes, self._doubtful_until, self._doubt_seconds = 0, 0.0, CAUTION_SECONDS
        gauge.own_bytes = self._own_bytes

    @property
    def kv(self) -> KvPages | None:
        return next((tenant for tenant in self._tenants if isinstance(tenant, KvPages)), None)

    @property
    def slack(self) -> int:
        """For what a step with no loan allocates outside its graph."""
        further_tokens = self._experts.standing_tokens - self._experts.max_decode_tokens
        return SLACK_BYTES + further_tokens * self.prompt_cost.per_token

    def admit(self, *tenants: Tenant) -> None:
        """vLLM makes their tensors as it starts."""
        self._tenants += tenants

    def note_request(self) -> None:
        self.free_at_request = self.gauge.free_bytes()

    def open(self, ranking: np.ndarray | None = None) -> None:
        """`ranking` says which experts to start with."""
        self._driver.synchronize()
        self._empty_torch()
        self.gauge.calibrate()
        self.is_open, self.lent_tokens = True, 0
        self._rebalance()
        self._cache.start_from(ranking)
        for helper in self.helpers:
            helper.open()
        self.tiers.open(ranking)

    def prepare(
        self, num_tokens: int, has_prompt: bool, logprob_bytes: int, keeps_loan: bool = False, num_requests: int = 1
    ) -> None:
        """Make room for a step. Raises OutOfMemoryError, with nothing run, if only a smaller step can fit."""
        # The step after a prompt is launched before the prompt's token is sent, which must not wait for pages to move.
        keeps_loan, self._had_prompt = keeps_loan or (self._had_prompt and (num_tokens > 0 or self.is_open)), has_prompt
        self._idle_since = math.inf if num_tokens or not self.is_open else time.monotonic()
        keeps_pages = self.is_open and (has_prompt or keeps_loan or not num_tokens)
        is_large = num_tokens > self._experts.standing_tokens or logprob_bytes > 0
        num_tokens *= is_large or (has_prompt and num_requests > STANDING_REQUESTS)
        borrows_more = num_tokens > self.lent_tokens or logprob_bytes > self._logprob_bytes
        has_ended = not num_tokens and not keeps_loan
        if borrows_more or (num_tokens < self.lent_tokens and (has_ended or self._kv_growth() > self._cache.num_bytes)):
            self.pages_lent += self._set_loan(num_tokens, logprob_bytes)
        elif (kv := self.kv) and not (kv.wanted <= kv.range.backed if keeps_pages else kv.wanted == kv.range.backed):
            self.pages_lent += self._rebalance()
        elif has_prompt:
            self.guard()

    @contextmanager
    def lending_to_tower(self, num_bytes: int) -> Iterator[None]:
        """Between `prepare` and its step. The tower is done before the step begins, so the step's loan serves both."""
        needs_more = num_bytes > self.lent_bytes
        self._driver.synchronize()
        self._empty_torch()
        self._tower_bytes = num_bytes
        try:
            self.pages_lent += self._rebalance() if needs_more else 0
            yield
        finally:
            self._tower_bytes = 0
        self._empty_torch()
        if needs_more:
            self._rebalance()

    def guard(self) -> None:
        """Give pages up if the card is under its reserve, and take them back if room has returned."""
        if not self.is_open:
            return
        for helper in self.helpers:  # first, since on a shared GPU their slots are worth less
            if helper.guard():
                self.tiers.wait_until_idle()
                helper.refill()
                self.tiers.note_holders()
        if time.monotonic() - self._idle_since > IDLE_SECONDS:
            self._idle_since = math.inf
            self._set_loan(0, 0)
        free = self.gauge.free_bytes()
        if free < self.reserve:
            overrun = self._overrun(self._driver.torch_bytes())
            if overrun and not self.lent_tokens:  # prompts of many sizes have each left blocks in torch's cache
                self._driver.synchronize()
                self._driver.release_torch_cache()
            pages = self._rebalance() if self._cache.num_bytes else 0
            self.pages_shed += pages
            if free + overrun < self.reserve:  # else our own steps are the cause, which no user can mend
                self._warning.give(free, self.reserve, pages, self._cache.num_slots)
        elif self._cache.can_grow and self._lendable(free) - self._cache.num_bytes >= self.lent_bytes + 2 * PAGE_BYTES:
            self._rebalance()

    def recover(self) -> None:
        """After a step ran out of memory: keep more free for a while, and twice as much if it happens again."""
        self.num_out_of_memory += 1
        is_repeat = time.monotonic() < self._cautious_until
        self._caution_bytes = min(2 * self._caution_bytes, 8192 * MIB) if is_repeat else 256 * MIB
        self._cautious_until = time.monotonic() + CAUTION_SECONDS
        self.pages_shed += self._set_loan(0, 0)

    def ledger(self, dense_bytes: int) -> Ledger:
        conversations, slots = self.kv.range.backed_bytes if self.kv else 0, self._cache.num_bytes
        prompt = (
            max(0, self._driver.torch_bytes() - self._torch_at_rest) if self.lent_tokens or self._tower_bytes else 0
        )
        runtime = self.gauge.held_bytes() - dense_bytes - conversations - prompt - slots
        return Ledger(dense_bytes, runtime, conversations, prompt, slots, self.reserve)

    def _set_loan(self, num_tokens: int, logprob_bytes: int) -> int:
        """Returns how many pages the cache gave up."""
        self._driver.synchronize()
        overrun = self._overrun(self._driver.peak_torch_bytes())
        if self.is_open and self.lent_bytes and not self._logprob_bytes and overrun > 0:
            self.prompt_cost = replace(self.prompt_cost, fixed=self.prompt_cost.fixed + overrun)
        self._empty_torch()  # blocks cached for one size of step rarely fit another
        self.lent_tokens, self._logprob_bytes = num_tokens, logprob_bytes
        return self._rebalance()

    def _kv_growth(self) -> int:
        return self.kv.wanted_bytes - self.kv.range.backed_bytes if self.kv else 0

    def _overrun(self, torch_bytes: int) -> int:
        """What steps took beyond their loan and the slack."""
        return max(0, torch_bytes - self._torch_at_rest - self.lent_bytes - self.slack)

    def _empty_torch(self) -> None:
        self._experts.streaming.release_buffer()
        self._driver.release_torch_cache()
        self._driver.peak_torch_bytes()
        self._torch_at_rest = self._driver.torch_bytes()

    @torch.inference_mode()
    def _rebalance(self) -> int:
        """Move pages to where they are wanted now. Returns how many the cache gave up."""
        self.tiers.wait_until_idle()  # filling slots reads through the same RAM
        before = self._cache.num_bytes
        if not self._move_pages(insists=False):
            self._doubt_free_memory()
            self._move_pages(insists=True)
        self.tiers.note_holders()
        if self.gauge.cap is not None:  # an underestimate may eat into the reserve, but never passes the cap
            self._driver.limit_torch(self._driver.torch_bytes() + self.gauge.cap - self.gauge.held_bytes() - PAGE_BYTES)
        return max(0, before - self._cache.num_bytes) // PAGE_BYTES

    def _doubt_free_memory(self) -> None:
        """Under WSL2, NVML may show gigabytes free on a card that gives no more."""
        self._unusable_bytes, self._doubtful_until = self.gauge.free_bytes(), time.monotonic() + self._doubt_seconds
        self._doubt_seconds = min(2 * self._doubt_seconds, LONGEST_DOUBT_SECONDS)

    def _move_pages(self, insists: bool) -> bool:
        """Whether the card gave every page. If it `insists`, only the cache may go without."""
        wanted = self._wanted_pages()
        for pages, kept in wanted:
            pages.keep_only(kept)
        growth = sum(len(kept - pages.backed) * pages.page_bytes for pages, kept in wanted)
        lendable = self._lendable(self.gauge.free_bytes()) - growth

        self.lent_bytes = max(self._loan(lendable), self._tower_bytes)
        if self.is_open:
            self._set_chunk(lendable + sum(len(kept) * pages.page_bytes for pages, kept in wanted))
            if self.lent_tokens > SMALLEST_CHUNK and self.lent_bytes > lendable + self.reserve:
                raise torch.OutOfMemoryError(f"{self.lent_tokens} tokens need {format_size(self.lent_bytes)}")
        for_cache = max(0, lendable - self.lent_bytes) if self.is_open else 0
        self._cache.shrink_to(for_cache)
        try:
            for pages, kept in wanted:
                pages.back(kept)
        except torch.OutOfMemoryError:
            if insists:
                raise
            return False
        return self._cache.grow_to(for_cache)

    def _loan(self, lendable: int) -> int:
        if self.lent_tokens <= self._experts.standing_tokens:
            return self._logprob_bytes
        unbuffered = self.prompt_cost.of(self.lent_tokens) + self._logprob_bytes - self._cache.prefetch_layout.num_bytes
        is_whole = self.is_open and self._cache.would_be_whole(lendable - unbuffered)
        return unbuffered + (0 if is_whole else self._experts.borrowed_bytes(self.lent_tokens))

    def _lendable(self, free: int) -> int:
        """What the cache would have with no prompt running."""
        spent = max(0, self._driver.torch_bytes() - self._torch_at_rest)
        caution = self._caution_bytes if time.monotonic() < self._cautious_until else 0
        caution += self._unusable_bytes if time.monotonic() < self._doubtful_until else 0
        returnable = min(spent, self.slack + self.lent_bytes)
        return self._cache.num_bytes + free + returnable - self.reserve - self.slack - caution

    def _wanted_pages(self) -> list[tuple[PagedRange, Set[int]]]:
        num_tokens = max(self.lent_tokens, self._experts.standing_tokens)
        return [(tenant.range, tenant.pages_for(num_tokens, self.lent_tokens > 0)) for tenant in self._tenants]

    def _own_bytes(self) -> int:
        rented = sum(tenant.range.backed_bytes for tenant in self._tenants)
        return self._driver.torch_bytes() + self._cache.num_bytes + rented

    def _set_chunk(self, room: int) -> None:
        """`room` is what the cache, a prompt with its token buffers, and the conversations share."""
        buffered = sum(tenant.row_bytes for tenant in self._tenants)
        cost = replace(self.prompt_cost, per_token=self.prompt_cost.per_token + buffered)
        lendable = room - (self.kv.wanted_bytes if self.kv else 0)
        self.chunk = choose_chunk(cost, lendable, self.largest_chunk)
        if self.kv:  # the reserve's other half is for what cannot be foreseen
            half = self.reserve // 2
            self.headroom = Headroom(room + half - cost.fixed, self.kv.block_bytes, cost.per_token, self.chunk, half)
        if self.chunk < self._logged_chunk * 3 // 4 or self.chunk < self._logged_chunk == self.largest_chunk:
            self._logged_chunk = self.chunk
            logger.info(
                "%s cuts the prompt chunk to %s tokens: it can lend %s, and %s tokens would borrow %s.",
                self.gauge.card, f"{self.chunk:,}", format_size(max(0, lendable)),
                f"{self.largest_chunk:,}", format_size(cost.of(self.largest_chunk)),
            )  # fmt: skip
