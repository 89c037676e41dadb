"""A worker's place in the pipeline: what it waits for and passes on in each step, and when it has the CPU's cores."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput

from strata_kernels.host.cpu_team import CpuTeam
from strata_placement.ledger import Headroom
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.spec.launch import Assignment
from strata_vllm.stages import peers
from strata_vllm.stages.channel import Address, Receiver, Sender, room_for
from strata_vllm.stages.hidden_states import HiddenStates
from strata_vllm.stages.network import Inbound, NetworkReceiver, NetworkSender, Outbound, Route
from strata_vllm.stages.samples import Samples


class Stage:
    """A step with tokens puts exactly one message on every channel, even if it fails. That keeps the stages in step.

    One whose answer has been guessed puts the guess before that answer, on the channel to the first stage.
    """

    def __init__(
        self,
        assignments: Sequence[Assignment],
        rank: int,
        runner: Any,
        team: CpuTeam | None,
        wake_lane: Callable[[], None] | None,
    ) -> None:
        """Call once the model is loaded. The lane's thread dozes off in a long wait for the stage before."""
        self.name = assignments[rank].describe(rank)
        self.is_last = rank == len(assignments) - 1
        self.upstream_headroom: Sequence[Headroom] = ()  # of the stages before this one, as of the last step
        self.hidden_states = HiddenStates(runner.intermediate_tensors, self._send_guess, self._take_cores)
        self._samples = Samples(runner, len(assignments))
        self._samples.relay_positions = runner.pp_handler.relay_positions
        runner.pp_handler = self._samples
        self._names = [each.describe(index) for index, each in enumerate(assignments)]
        self._is_near = [each.node == assignments[rank].node for each in assignments]
        self._rank, self._runner, self._team = rank, runner, team
        self._shared_threads, self._is_only_step = assignments[rank].shared_cpu_threads, False
        self._ends: list[Inbound | Outbound] = []
        self._wake_lane = wake_lane
        self._owes_guess = self._is_overlapped = False
        self.overlaps = Counter[str]()  # by outcome
        self._take_cores()

    @property
    def is_waiting(self) -> bool:
        """For another stage."""
        return any(end.is_waiting for end in self._ends)

    @property
    def is_ahead(self) -> bool:
        """Whether it runs this step on a guess, which it must then `confirm`."""
        return self._samples.is_ahead

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile what only an answer from the last stage would run."""
        if not self.is_last:
            self._samples.warm_up()

    @torch.inference_mode()
    def connect(self, host: HostMemory) -> None:
        """Call on every stage, once it has warmed up by itself."""
        hidden, samples, rank, names = self.hidden_states, self._samples, self._rank, self._names

        def receive_from(other: int, num_slots: int, slot_bytes: int) -> Inbound:
            if self._is_near[other]:
                return Receiver(names[other], num_slots, slot_bytes)
            return NetworkReceiver(names[other], Route(other, rank, num_slots, slot_bytes), host.share)

        def send_to(other: int, address: Address | Route) -> Outbound:
            if isinstance(address, Route):
                return NetworkSender(names[other], address, host.share)
            return Sender(names[other], address, host.share)

        if rank > 0:
            hidden.inbound = receive_from(rank - 1, 1, room_for(list(hidden.inputs.values())))
        if not self.is_last:
            samples.inbound = receive_from(len(names) - 1, 2 * len(names), samples.answer_bytes)
        receivers = hidden.inbound, samples.inbound
        offers: list[Any] = peers.gather((*(each and each.address for each in receivers), hidden.rows))
        if self.is_last:
            samples.outbound = [send_to(index, offers[index][1]) for index in range(rank)]
        else:
            address, _, hidden.next_rows = offers[rank + 1]
            hidden.outbound = send_to(rank + 1, address)
        for receiver in filter(None, receivers):
            receiver.accept(host.share)
        self._ends = [end for end in (*receivers, hidden.outbound, *samples.outbound) if end]
        self._allow_threads(1)

    @torch.inference_mode()
    def begin(
        self, step: SchedulerOutput, attempt: int, is_only_step: bool, checks_guess: bool, may_run_ahead: bool
    ) -> int | None:
        """Before every step, also one with no tokens. Returns an attempt that turns out to have failed, if any."""
        if not self._ends:  # no hand-off holds it back yet, and vLLM reuses host buffers that queued kernels read
            torch.accelerator.synchronize()
        num_tokens = step.total_num_scheduled_tokens
        requests, leaving = step.num_scheduled_tokens.keys(), step.finished_req_ids.union(step.preempted_req_ids or ())
        failed = self._samples.begin(attempt, requests, leaving, checks_guess and self._rank == 0, may_run_ahead)
        self.hidden_states.begin(num_tokens)
        self._owes_guess = checks_guess and self.is_last
        self._is_only_step, self._is_overlapped = is_only_step, checks_guess if self._rank else self.is_ahead
        if num_tokens and self._rank == 0:
            self._take_cores()
        return failed

    @torch.inference_mode()
    def confirm(self, restore: Callable[[int], None] | None) -> bool:
        """Returns whether the guess held. If not, `restore` is told how many tokens the step before did give.

        It is None if the run has failed. Raises FailedUpstream if the step before has.
        """
        has_held = self._samples.confirm(restore)
        self.overlaps["kept" if has_held else "discarded"] += 1
        if not has_held:
            self._is_overlapped = False
            self._take_cores()
        return has_held

    @torch.inference_mode()
    def pass_on(self, has_failed: bool, headroom: Sequence[Headroom], check: Callable[[], None]) -> None:
        """After the forward pass of a step with tokens."""
        self.upstream_headroom = self.hidden_states.end(has_failed, headroom, check)
        if not self.is_last:
            self._allow_threads(1)

    @torch.inference_mode()
    def answer(self, has_failed: bool) -> None:
        """After its sampling."""
        if self.is_last:
            self._samples.answer(has_failed)
            self._allow_threads(1)

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """For measurements: each stage in turn has the cores and the RAM's bandwidth to itself."""
        self._allow_threads(1)
        with peers.one_at_a_time():
            self._allow_threads(None)
            yield
            self._allow_threads(1)

    def _send_guess(self) -> None:
        """As late as can be, so that the card makes it while the host prepares the step."""
        if self._owes_guess:
            self._owes_guess, chain = False, self._runner.speculator.read_guess()
            self._samples.send_guess(chain)
            self._is_overlapped = bool(chain)

    def _take_cores(self) -> None:
        self._allow_threads(None if self._is_only_step and not self._is_overlapped else self._shared_threads)
        if self._wake_lane:
            self._wake_lane()

    def _allow_threads(self, count: int | None) -> None:
        if self._team:
            self._team.allow(count or self._team.num_threads)
