"""vLLM's MTP speculator, for any number of drafts up to the most, doing no work that the drafts do not need."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import SpeculatorBatchDescriptor
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from strata_kernels.drafts.confidence import note_confidences
from strata_kernels.drafts.repeats import DROPPED, Texts, continue_repeats
from strata_vllm.drafting.guide import DraftNotes
from strata_vllm.experts.lanes.shared import SharedLane, add_shared
from strata_vllm.layers.partial_head import PartialHead
from strata_vllm.layers.quant_config import loading_draft
from strata_vllm.layers.weights import RunExperts


class Speculator(MTPSpeculator):
    """Its first pass covers every token of the step, to fill the draft layer's KV. Later ones add a draft each."""

    prefill_cudagraph_manager: Any
    head: PartialHead | None
    _texts: Texts

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.notes = DraftNotes()
        self.confidences = torch.zeros_like(self.draft_token_confidence_probs)  # by vLLM's slot for each request
        self._wanted_rows: torch.Tensor | None = None  # None for all
        self._is_silent = False
        self._silent_graphs: Any = None

    def load_draft_model(self, target_model: torch.nn.Module, target_attn_layer_names: set[str]) -> torch.nn.Module:
        with loading_draft(self.vllm_config.quant_config.weights):
            model = super().load_draft_model(target_model, target_attn_layer_names)
        target = target_model.get_language_model() if hasattr(target_model, "get_language_model") else target_model
        model.lm_head, self.head = target.lm_head, PartialHead.of(target.lm_head)
        model.model.embed_tokens = target.model.embed_tokens  # vLLM builds one on the last stage too
        return model

    def for_wanted_rows(self, run: RunExperts) -> RunExperts:
        """The draft layer's KV comes before its experts, so only rows that lead to a draft need those."""

        def run_wanted(
            layer: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, shared: SharedLane | None
        ) -> torch.Tensor:
            rows = self._wanted_rows
            if rows is None:
                return run(layer, x, ids, weights, shared)
            out = torch.zeros_like(x)
            if len(rows):
                out.index_copy_(0, rows, run(layer, x[rows], ids[rows], weights[rows], None))
            return add_shared(out, shared)

        return run_wanted

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        cudagraph_mode = cudagraph_mode.without_piecewise()  # a piece would hold one choice of wanted rows
        super().init_cudagraph_manager(cudagraph_mode)
        self._silent_graphs = self.prefill_cudagraph_manager
        super().init_cudagraph_manager(cudagraph_mode)
        later_passes = self.decode_cudagraph_manager
        if self.supports_decode_metadata_update:  # they are all in one graph, so each count needs its own
            counts = range(self.num_speculative_steps, 1, -1)
            later_passes._capture_descs = {
                mode: [SpeculatorBatchDescriptor(**vars(d), num_speculative_tokens=n) for d in descs for n in counts]
                for mode, descs in later_passes._capture_descs.items()
            }

    def capture(self) -> None:
        super().capture()
        buffers, groups = self._prefill_capture_inputs()
        with self._silent(True):
            self._silent_graphs.capture(
                self._prefill, self.model_state, buffers, self.block_tables, groups, self.kv_cache_config
            )

    def prepare_propose(self, batch: InputBatch, sampled: torch.Tensor, rejected: torch.Tensor, sampler: Any) -> None:
        super().prepare_propose(batch, sampled, rejected, sampler)
        self._texts = Texts(sampler.req_states.all_token_ids.gpu, sampler.req_states.total_len.gpu)

    @torch.inference_mode()
    def propose(
        self, input_batch: InputBatch, *args: Any, num_speculative_tokens: int | None = None, **kwargs: Any
    ) -> torch.Tensor:
        notes, self.notes = self.notes, DraftNotes()
        num_passes = 1 if notes.distances and num_speculative_tokens else num_speculative_tokens
        if self.head:
            self.head.choose(notes.spans)
        with self._silent(num_passes == 0):
            drafts = super().propose(input_batch, *args, num_speculative_tokens=num_passes, **kwargs)
        if num_passes == 0:
            return drafts
        confidences = self.draft_token_confidence_probs[: len(drafts)]
        if notes.distances:
            distances = [notes.distances.get(name, 0) for name in input_batch.req_ids]
            on_device = async_tensor_h2d(distances, self.device, torch.int32)
            continue_repeats(drafts, confidences, self._texts, input_batch.idx_mapping, on_device)
        self.confidences[input_batch.idx_mapping] = confidences
        return without_doubts(drafts, confidences, notes.least_confidence)

    def compute_draft_logits(self, hidden_states: torch.Tensor, spec_step_idx: int) -> torch.Tensor:
        logits = self.head(hidden_states) if self.head else super().compute_draft_logits(hidden_states, spec_step_idx)
        note_confidences(logits, self.draft_token_confidence_probs, self.current_draft_step)
        return logits

    def _prefill(self, num_reqs: int, *args: Any, **kwargs: Any) -> None:
        self._wanted_rows = self.last_token_indices[: 0 if self._is_silent else num_reqs]
        try:
            super()._prefill(num_reqs, *args, **kwargs | {"skip_sample": self._is_silent})
        finally:
            self._wanted_rows = None

    @contextmanager
    def _silent(self, is_silent: bool) -> Iterator[None]:
        """With no draft to make, the first pass has graphs of its own, without the experts and the head."""
        usual = self.prefill_cudagraph_manager
        self._is_silent, self.prefill_cudagraph_manager = is_silent, self._silent_graphs if is_silent else usual
        try:
            yield
        finally:
            self._is_silent, self.prefill_cudagraph_manager = False, usual


def without_doubts(drafts: torch.Tensor, confidences: torch.Tensor, least: float) -> torch.Tensor:
    return drafts.masked_fill((confidences < least).cumsum(1) > 0, DROPPED) if least else drafts
