"""vLLM's scheduler with a memory for conversations: where their turns ended, and in which tier they wait."""

from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from strata_patches import passed_states
from strata_placement.sizes import format_size
from strata_vllm.conversations.turns import chunks
from strata_vllm.conversations.turns.keeper import Hit, TurnKeeper
from strata_vllm.conversations.turns.moves import Moves
from strata_vllm.conversations.turns.openings import Openings
from strata_vllm.conversations.turns.points import Points
from strata_vllm.conversations.turns.ram_watch import RamWatch
from strata_vllm.engine.retention import Retention
from strata_vllm.spec.launch import Launch

logger = init_logger(f"vllm.{__name__}")


class ContinuingScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        manager, self.turns, self.num_mark_blocks = self.kv_cache_manager, None, 0
        self.ram_watch: RamWatch | None = None
        points = Points(manager)
        if not (manager.enable_caching and points.knows_every_layer) or self.cache_config.use_replayssm:
            self.retention = Retention(manager.block_pool)
            return
        tokenizer = getattr(self.structured_output_manager, "tokenizer", None)
        self.turns = TurnKeeper(manager, points, Openings.of(self.vllm_config.additional_config, tokenizer))
        self.retention = Retention(manager.block_pool, self.turns.is_parked)
        if points.state_groups:
            passed_states.apply()
            self.num_mark_blocks = len(points.managers)

    def open_ram_cache(self, ask: Callable[..., list[Any]], wake: Callable[[], None]) -> None:
        if not self.turns or not (launch := Launch.of(self.vllm_config)).ram_cache:
            return
        block_bytes = sum(by_stage := ask("block_bytes"))
        if num_slots := launch.num_parked_blocks(by_stage):
            ask("open_ram_cache", args=(num_slots,))
            here = slice(self.parallel_config.local_world_size)  # it sees only this machine's RAM
            self.ram_watch = RamWatch(num_slots, sum(by_stage[here]), sum(ask("pinned_file_bytes")[here]), wake)
        self.turns.parking.num_slots = num_slots
        logger.info("Idle conversations have %s of RAM.", format_size(num_slots * block_bytes))

    def prepare_for(self, waiting: list[Request], chunk: int) -> tuple[dict[Request, int], bool]:
        """Before a step. Returns how many tokens these requests have cached, and whether blocks came or went for it."""
        if not self.turns:
            return {}, False
        if self.ram_watch and self._must_resize_ram:
            self.turns.resize_ram(self.ram_watch.num_slots)
        starts, num_blocks = self.turns.expect(waiting)
        cached = {request: point.end for request, point in starts.items()}
        if any(each.num_tokens - cached.get(each, each.num_computed_tokens) > chunk for each in waiting):
            num_blocks = self.kv_cache_config.num_blocks  # bringing parked ones back costs less than shorter chunks
        may_evict = bool(self.turns.parking.slots) and not self.finished_req_ids  # the disk cache has yet to see those
        has_made_way = may_evict and self.retention.make_way(num_blocks, self.turns.wanted_blocks)
        has_fetched = self.turns.fetch(starts)
        return cached, has_made_way or has_fetched

    def finish_step(self, step: SchedulerOutput) -> tuple[Moves, bool]:
        """Once vLLM has made it. Returns its moves, and whether idle blocks were trimmed."""
        moves = self.turns.follow(step, self.requests) if self.turns else Moves()
        if is_due := self.retention.is_due(is_idle=not self.running):
            self.retention.trim(self.turns.wanted_blocks if self.turns else set())
        return moves, is_due

    def has_requests(self) -> bool:
        return super().has_requests() or self._must_resize_ram

    @property
    def _must_resize_ram(self) -> bool:
        return bool(self.ram_watch and self.turns and self.ram_watch.num_slots != self.turns.parking.num_slots)

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        if (is_reset := super().reset_prefix_cache(*args, **kwargs)) and self.turns:
            self.turns.parking.clear()
        return is_reset

    def _get_local_prefix_cache_hit(self, request: Request, max_cache_hit_length: int | None = None) -> Hit:
        hit = super()._get_local_prefix_cache_hit(request, max_cache_hit_length)
        return self.turns.improve(request, hit) if self.turns and max_cache_hit_length is None else hit

    def _mamba_block_aligned_split(self, request: Request, num_tokens: int, *cached: int) -> int:
        start, size = request.num_computed_tokens + sum(cached), self.cache_config.block_size
        if not self.turns or start + 1 >= max(request.num_prompt_tokens, request.num_tokens - 1):
            return super()._mamba_block_aligned_split(request, num_tokens, *cached)
        stops = [stop for stop in self.turns.stops(request) if stop < request.num_prompt_tokens]
        if start % size:  # the disk cache saves whole blocks
            return chunks.cut(request, start, start + num_tokens, size, stops, self.connector is not None) - start
        end = start + super()._mamba_block_aligned_split(request, num_tokens, *cached)
        return chunks.first_stop(start, end, stops) - start

    def _needs_no_more_steps(self, request: Request) -> bool:
        """Nor does one follow at once if the last may pass `max_tokens`: it would overwrite the state at that token."""
        may_end = request.num_output_tokens + request.num_output_placeholders >= request.max_tokens
        return (may_end and self.num_mark_blocks > 0) or super()._needs_no_more_steps(request)

    def _update_request_with_output(self, request: Request, new_token_ids: list[int], is_stale: bool = False) -> Any:
        if self.turns and not is_stale:
            self.turns.note_answer(request, len(new_token_ids))
        return super()._update_request_with_output(request, new_token_ids, is_stale)

    def _free_request_blocks(self, request: Request) -> None:
        if not self.turns:
            blocks = {block for table in self.kv_cache_manager.get_block_ids(request.request_id) for block in table}
            self.retention.record(blocks - {0}, request.num_tokens, 0)
            return super()._free_request_blocks(request)
        if request.is_finished():
            self.turns.mark_reply(request)
        super()._free_request_blocks(request)
        blocks, num_cached = self.turns.release(request)
        self.retention.record(blocks, request.num_tokens, num_cached)
