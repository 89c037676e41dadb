"""Hidden states on their way from each stage to the next."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.distributed.pp_transport import (
    AsyncIntermediateTensors,
    IntermediateTensorSpec,
    PPTransport,
    check_intermediate_tensors,
    intermediate_tensor_specs,
)
from vllm.sequence import IntermediateTensors

from strata_placement.ledger import Headroom
from strata_vllm.experts.lanes.host import WaitRanOut
from strata_vllm.stages.channel import Note
from strata_vllm.stages.network import Inbound, Outbound


class FailedUpstream(Exception):
    """This step has failed on an earlier stage, or the one before it on any."""


class HiddenStates(PPTransport):
    """Until it has its channels, the stage runs by itself, on zeros. That is how it warms up."""

    inbound: Inbound | None = None
    outbound: Outbound | None = None

    def __init__(
        self, inputs: IntermediateTensors | None, before_wait: Callable[[], None], on_arrival: Callable[[], None]
    ) -> None:
        """`inputs` is the runner's own buffer, which its graphs read."""
        self.inputs: dict[str, torch.Tensor] = dict(inputs.tensors) if inputs else {}
        self.rows = intermediate_tensor_specs(inputs, sequence_parallel=frozenset())
        self.next_rows: dict[str, IntermediateTensorSpec] = {}  # what the next stage expects
        self._before_wait, self._on_arrival = before_wait, on_arrival
        self._num_tokens = 0
        self._arrived: Note | None = None
        self._outputs: list[torch.Tensor] = []

    def begin(self, num_tokens: int) -> None:
        self._num_tokens, self._arrived, self._outputs = num_tokens, None, []

    def recv(self, pp_group: Any) -> IntermediateTensors:
        """The wait comes when the runner first looks at them, so it prepares the step while earlier stages run."""
        return AsyncIntermediateTensors(self.inputs, comm_postprocess=[self._fill_inputs])

    def send(self, tensors: dict[str, torch.Tensor], pp_group: Any) -> None:
        if self.outbound:
            check_intermediate_tensors(tensors, self.next_rows)
            self._outputs = [tensors[name] for name in self.next_rows]

    def end(self, has_failed: bool, headroom: Sequence[Headroom], check: Callable[[], None]) -> Sequence[Headroom]:
        """Pass the step on, once `check` has found no fault in it. Returns the earlier stages' headroom."""
        if self.inbound and not self._arrived:
            self._before_wait()
            self._arrived = self.inbound.wait()
            self.inbound.take()
        upstream = self._arrived.headroom if self._arrived else ()
        if self.outbound:
            outputs, self._outputs = self._outputs, []
            self.outbound.write(outputs)
            try:
                check()
            except WaitRanOut:
                has_failed = True
            self.outbound.post(Note(self._num_tokens, has_failed, (*upstream, *headroom)))
        return upstream

    def _fill_inputs(self) -> None:
        rows = [tensor[: self._num_tokens] for tensor in self.inputs.values()]
        if not self.inbound:
            for tensor in rows:
                tensor.zero_()
            return
        self._before_wait()
        note = self._arrived = self.inbound.wait()
        if note.has_failed:
            self.inbound.take()
            raise FailedUpstream
        assert note.num_rows == self._num_tokens, "the stages are out of step"
        self._on_arrival()
        self.inbound.take(rows)
