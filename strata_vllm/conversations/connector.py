"""The KV connector. In the scheduler it decides what is saved and restored; a worker's hands over its blocks."""

import itertools
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1, SupportsHMA
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from strata_patches import block_shortage
from strata_vllm.conversations.entries import Entries
from strata_vllm.conversations.messages import Job, Jobs, NeededLayers
from strata_vllm.conversations.prefix import Prefix

MOST_SAVES = 32  # at once: each holds its blocks, so a slow disk must not get further behind
MOST_LOADS = 2  # that may fail for one request. The second finds what the first left whole.
FINDING_SECONDS = 2.0  # after which a disk that has not answered counts as holding nothing


@dataclass
class _Conversation:
    request: Request
    prefix: Prefix
    found: Future[int] | None = None  # tokens on disk
    finding_until: float = 0.0
    num_loading: int = 0
    num_failures: int = 0


@dataclass
class _Save:
    blocks: list[KVCacheBlock]
    num_workers: int  # that have yet to report


class DiskConnector(KVConnectorBase_V1, SupportsHMA):
    """It saves only what vLLM's prefix cache holds. Those blocks never change, so they can be copied at leisure."""

    needed: NeededLayers  # in a worker, its own. In the scheduler, all of theirs.
    caches: dict[str, torch.Tensor]  # in a worker

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.chosen = self._kv_transfer_config.kv_connector_extra_config
        self.entries = Entries(Path(self.chosen["folder"]), self.chosen["description"])
        block_shortage.apply()
        self._finder = ThreadPoolExecutor(1, "strata-find")
        self._conversations: dict[str, _Conversation] = {}
        self._prefilling: dict[str, _Conversation] = {}
        self._ended: list[_Conversation] = []
        self._loads: list[Job] = []
        self._saves: dict[str, _Save] = {}
        self._numbers = itertools.count()
        self._num_workers = self._restored_tokens = 0

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.caches = kv_caches

    def get_handshake_metadata(self) -> NeededLayers:
        return self.needed

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, NeededLayers]) -> None:
        self._num_workers = len(metadata)
        self.needed = NeededLayers(
            frozenset(name for layers in metadata.values() for name in layers.kv),
            frozenset(name for layers in metadata.values() for name in layers.state),
        )

    def on_new_request(self, request: Request) -> None:
        conversation = _Conversation(request, Prefix(request))
        self._conversations[request.request_id] = self._prefilling[request.request_id] = conversation

    def may_load_async(self, request: Request) -> bool:
        return True

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        conversation = self._conversations[request.request_id]
        if request.skip_reading_external_kv or conversation.num_failures >= MOST_LOADS:
            return 0, False
        if conversation.found is None:
            wanted = self.entries, self.needed.kv, self.needed.state, request.get_max_cache_hit_length()
            conversation.found = self._finder.submit(conversation.prefix.longest_held, *wanted)
            conversation.finding_until = time.monotonic() + FINDING_SECONDS
        if not conversation.found.done():
            return None if time.monotonic() < conversation.finding_until else 0, False
        num_tokens = max(0, conversation.found.result() - num_computed_tokens)
        return num_tokens, num_tokens > 0

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """None is spared vLLM's clearing: a load waits for that, and may end inside a block."""
        return ()

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        conversation = self._conversations[request.request_id]
        found, conversation.found = conversation.found, None  # if it is preempted, it looks again
        if found and num_external_tokens:
            conversation.num_loading, end = num_external_tokens, found.result()
            spans = conversation.prefix.spans(end)
            self._loads.append(Job(request.request_id, spans, blocks.get_block_ids(), end - num_external_tokens))

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> tuple[bool, None]:
        if conversation := self._conversations.pop(request.request_id, None):
            self._ended.append(conversation)
        return False, None

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Jobs:
        """A prompt is saved as soon as it is read, since the next turn may drop the reply's reasoning."""
        wanted = []
        for name, conversation in list(self._prefilling.items()):
            if (request := conversation.request).num_output_tokens or request.is_finished():
                del self._prefilling[name]
                wanted += [
                    (conversation, request.shared_prefix_boundary),
                    (conversation, request.num_prompt_tokens - 1),
                ]
        wanted += [(conversation, conversation.request.num_tokens - 1) for conversation in self._ended]
        saves = {}
        for conversation, most in wanted:
            blocks, end, _ = self._manager.coordinator.find_longest_cache_hit(conversation.request.block_hashes, most)
            if end and len(self._saves) < MOST_SAVES and (spans := conversation.prefix.spans(end))[-1] not in saves:
                saves[spans[-1]] = Job(self._hold(blocks), spans, KVCacheBlocks(blocks).get_block_ids())
        loads, self._loads, self._ended = self._loads, [], []
        return Jobs(loads, list(saves.values()), self._restored_tokens, block_shortage.was_short(self._manager))

    def update_connector_output(self, output: KVConnectorOutput) -> None:
        for name in output.finished_recving or ():
            if conversation := self._conversations.get(name):
                conversation.request.has_failed_kv_load = False  # or vLLM would not let it look a second time
                if name in output.failed_recving:
                    conversation.num_failures += 1
                else:
                    self._restored_tokens += conversation.num_loading
        for name in output.kv_connector_worker_meta.names if output.kv_connector_worker_meta else ():
            self._saves[name].num_workers -= 1
            if not self._saves[name].num_workers:
                self._manager.block_pool.free_blocks(reversed(self._saves.pop(name).blocks))

    def has_pending_push_work(self) -> bool:
        """Workers report with their steps, so those must go on."""
        return bool(self._saves)

    def has_pending_block_frees(self) -> bool:
        return bool(self._saves)

    @property
    def _manager(self) -> Any:
        return self._kv_cache_manager

    def _hold(self, tables: tuple[list[KVCacheBlock], ...]) -> str:
        name, blocks = str(next(self._numbers)), [block for table in tables for block in table if not block.is_null]
        self._manager.block_pool.touch(blocks)
        self._saves[name] = _Save(blocks, self._num_workers)
        return name

    def _unused(self, *args: Any, **kwargs: Any) -> None:
        """Nothing is moved inside a forward pass, which may be a graph, or may fail and never report."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _unused
