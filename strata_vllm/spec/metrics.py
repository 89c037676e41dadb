"""Every metric that Strata exports."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Sample(NamedTuple):
    metric: str
    value: float
    labels: dict[str, str]


@dataclass(frozen=True)
class Metric:
    name: str  # as scraped
    kind: Literal["counter", "gauge"]
    help: str

    def sample(self, value: float, **labels: str) -> Sample:
        return Sample(self.name, value, labels)


ALL = (
    ROUTED := Metric("strata_routed_experts_total", "counter", "Uses of a routed expert, by where it was served from."),
    DECLINED := Metric(
        "strata_helper_declined_total", "counter", "Uses of a helper's expert that it had no time for, by stage."
    ),
    MOVED := Metric(
        "strata_link_bytes_total", "counter", "Expert bytes moved from RAM to a card, by the way they went."
    ),
    WAITED := Metric("strata_lane_wait_seconds_total", "counter", "Time that steps waited for a lane."),
    SLOTS := Metric("strata_cache_slots", "gauge", "Experts that the cache has room for now."),
    EVICTIONS := Metric("strata_cache_evictions_total", "counter", "Experts that gave their slot to another."),
    LENT := Metric("strata_cache_pages_lent_total", "counter", "Cache pages given to prompts and conversations."),
    SHED := Metric("strata_cache_pages_shed_total", "counter", "Cache pages given up because the card ran low."),
    FREE := Metric("strata_vram_free_bytes", "gauge", "The lesser of the card's free memory and its cap's."),
    LOWEST_FREE := Metric("strata_vram_free_low_water_bytes", "gauge", "The least free VRAM sampled since the start."),
    LEDGER := Metric("strata_vram_ledger_bytes", "gauge", "What a card's memory goes to."),
    CHUNK := Metric("strata_prompt_chunk_tokens", "gauge", "The longest prompt chunk that memory allows now."),
    OUT_OF_MEMORY := Metric("strata_out_of_memory_total", "counter", "Steps that ran out of VRAM and were recomputed."),
    STALLS := Metric("strata_stalls_total", "counter", "Steps that made no progress for a long time."),
    EXPERTS := Metric("strata_model_experts", "gauge", "Routed experts in the model, over all its layers."),
    RAM := Metric("strata_ram_weights_bytes", "gauge", "Weights held in RAM."),
    RAM_SLOTS := Metric("strata_ram_slots", "gauge", "Experts that RAM has room for."),
    DISK := Metric("strata_disk_read_bytes_total", "counter", "Expert bytes read from the model's files into RAM."),
    WRITTEN_BACK := Metric("strata_ram_written_back_bytes_total", "counter", "Expert bytes that a card gave to RAM."),
    FOUND := Metric("strata_missed_experts_total", "counter", "Experts that steps asked RAM for, by where they were."),
    RAM_SHED := Metric("strata_ram_shed_bytes", "gauge", "Experts' RAM that is given back, as the machine is short."),
    DRAFT_STEPS := Metric("strata_draft_steps_total", "counter", "Requests' decode steps, by their number of drafts."),
    DRAFTS := Metric("strata_draft_tokens_total", "counter", "Drafts, by their place in the window and their fate."),
    COPIED_DRAFTS := Metric("strata_draft_copied_tokens_total", "counter", "Drafts from a repeat, by their fate."),
    STEP_TOKENS := Metric("strata_draft_step_tokens_total", "counter", "Tokens that those decode steps gave."),
    OVERLAPS := Metric("strata_overlapped_windows_total", "counter", "Windows run on a guess, by their fate."),
    HITS := Metric("strata_prompt_cache_hits_total", "counter", "Prompts that began cached, by the slowest tier used."),
    HIT_TOKENS := Metric("strata_prompt_cache_tokens_total", "counter", "The tokens that those prompts found cached."),
    PARKED := Metric("strata_ram_cache_bytes", "gauge", "RAM for idle conversations, used and free."),
    PARKED_EVICTIONS := Metric("strata_ram_cache_evictions_total", "counter", "Blocks that gave their RAM to others."),
    KV_RAM := Metric("strata_kv_ram_bytes", "gauge", "RAM for paged KV, used and free."),
    KV_RESIDENT := Metric("strata_kv_resident_bytes", "gauge", "VRAM for the cells of paged KV that are in use."),
    KV_FETCHED := Metric("strata_kv_fetched_bytes_total", "counter", "Paged KV that attention fetched from RAM."),
    RESTORED := Metric("strata_disk_cache_restored_tokens_total", "counter", "Prompt tokens restored from disk."),
    STORED := Metric("strata_disk_cache_size_bytes", "gauge", "Conversations in the state folder, at the last save."),
    STORE_MOVED := Metric("strata_disk_cache_bytes_total", "counter", "Conversations' bytes read and written."),
    STORE_EVICTIONS := Metric("strata_disk_cache_evictions_total", "counter", "Spans deleted to keep to the limit."),
    REJECTED := Metric("strata_disk_cache_rejected_total", "counter", "Entries that a restore found damaged or gone."),
    UNSAVED := Metric("strata_disk_cache_failed_saves_total", "counter", "Saves that the disk or the limit refused."),
    PLAN := Metric("strata_plan_info", "gauge", "How the model is placed, in the labels."),
)
