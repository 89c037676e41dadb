"""On a GPU, the tensors start and end in VRAM, and the shared memory is pinned."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.harness.metrics import wait_until
from strata_placement.ledger import Headroom
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.errors import StrataError
from strata_vllm.stages import channel
from strata_vllm.stages.channel import Note, Receiver, Sender
from tests.support.host_driver import driver_for


@pytest.fixture
def host(device):
    return HostMemory(driver_for(device))


def connect(host, num_slots=1):
    receiver = Receiver("stage 0", num_slots, 4096)
    sender = Sender("stage 1", receiver.address, host.share)
    receiver.accept(host.share)
    return sender, receiver


def message(number, device):
    """Sizes that are no multiple of the next type's, and a tensor that is not contiguous."""
    generator = torch.Generator().manual_seed(number)
    states = torch.randn(number, 14, generator=generator).bfloat16().to(device)
    return [states[:, ::2], torch.randint(1 << 40, (number, 3), generator=generator).to(device)]


def note(number):
    return Note(number, number == 5, tuple(Headroom(-stage << 33, number, stage, 256) for stage in range(number - 1)))


@pytest.mark.parametrize("num_slots", [1, 3])
def test_a_sender_that_runs_ahead_overwrites_nothing(host, device, num_slots):
    sender, receiver = connect(host, num_slots)
    sent = []

    def send():
        for number in range(1, 9):
            sender.write(message(number, device))
            sender.post(note(number))
            sent.append(number)

    with ThreadPoolExecutor() as pool:
        sending = pool.submit(send)
        wait_until(lambda: len(sent) >= num_slots and sender.is_waiting)
        assert len(sent) == num_slots
        for number in range(1, 9):
            expected = message(number, device)
            targets = [torch.zeros_like(tensor) for tensor in expected]
            assert receiver.wait() == note(number)
            receiver.take(targets)
            assert all(map(torch.equal, targets, expected))
        sending.result()


def test_a_peer_that_has_gone_is_named_at_either_end(host):
    sender, receiver = connect(host)
    sender.close()
    with pytest.raises(StrataError, match="process of stage 0 has ended"):
        receiver.wait()

    sender, receiver = connect(host)
    receiver.close()
    with pytest.raises(StrataError, match="process of stage 1 has ended"):
        sender.post(Note(1, False))


def test_a_silent_peer_is_not_waited_for_without_end(host, monkeypatch):
    monkeypatch.setattr(channel, "PATIENCE_SECONDS", 0.05)
    sender, receiver = connect(host)
    with pytest.raises(StrataError, match=r"Nothing has come from stage 0 for 0\.05 s"):
        receiver.wait()
    sender.post(Note(1, False))
    with pytest.raises(StrataError, match="Nothing has come from stage 1"):
        sender.write()


def test_only_the_holder_of_the_address_is_accepted(host):
    receiver = Receiver("stage 0", 1, 4096)
    Sender("stage 1", receiver.address._replace(secret=os.urandom(16)), host.share)
    with pytest.raises(StrataError, match="Another program connected in place of stage 0"):
        receiver.accept(host.share)
