"""The cards, their links, and the RAM that can be pinned for them."""

import platform
from collections.abc import Iterator

import pynvml

from strata_placement.cards import OLDEST_FOR_KERNELS, OLDEST_WITH_BFLOAT16
from strata_placement.sizes import format_size
from strata_vllm.device import cards
from strata_vllm.device.cards import Card
from strata_vllm.launch.checks.finding import Finding
from strata_vllm.launch.probing import link, pinning
from strata_vllm.launch.probing.cuda import Cuda, CudaError

SLOW_LINK_GBPS = 10  # PCIe 3 x16 and PCIe 4 x8 are over it
_HAS_VIRTUAL_MEMORY = 102  # of CUdevice_attribute
_CUDA_FIX = "Close other programs on the card, and look for Xid errors in `dmesg`."


def check_gpus(pin_bytes: int) -> Iterator[Finding]:
    """CUDA stays off the cards that CUDA_VISIBLE_DEVICES hides."""
    try:
        listed, visible = cards.list_cards(), cards.visible_cards()
        usable = [card for card in visible if card.capability >= OLDEST_FOR_KERNELS]
        if not visible:
            fact = f"CUDA_VISIBLE_DEVICES hides all {len(listed)}" if listed else "none is found"
            yield Finding(
                "Cards", fact, "Strata will serve on the CPU, slowly." + " Unset it to use them." * bool(listed)
            )
        for card in visible:
            yield from _check_card(card) if card in usable else [_too_old(card, is_fatal=not usable)]
        if usable:
            yield _check_pinning(usable[0], pin_bytes)
    except pynvml.NVMLError as error:
        advice = "Look for Xid errors in `dmesg`, and check each card's power and slot."
        yield Finding("Cards", f"NVML cannot describe them: {error}", advice, is_fatal=True)


def _too_old(card: Card, is_fatal: bool) -> Finding:
    advice = "Strata needs an RTX 20 card or newer. Hide this one with CUDA_VISIBLE_DEVICES."
    return Finding("Card", "{}: compute capability {}.{}".format(card, *card.capability), advice, is_fatal)


def _check_card(card: Card) -> Iterator[Finding]:
    free, advice = card.free_bytes(), []
    if card.capability < OLDEST_WITH_BFLOAT16:
        advice.append("It lacks bfloat16, so for Flash-Next it can only be a helper to an RTX 30 card or newer.")
    if free < 0.8 * card.total_bytes:
        advice.append("Close the other programs on it: the expert cache gets only what they leave.")
    fact = "{}: compute capability {}.{}, {} of {} free"
    yield Finding(
        "Card", fact.format(card, *card.capability, *map(format_size, (free, card.total_bytes))), " ".join(advice)
    )
    try:
        if not Cuda(card).attribute(_HAS_VIRTUAL_MEMORY):
            fix = "The expert cache needs them. In a virtual machine, pass the whole card through."
            yield Finding("CUDA", f"{card} lacks the virtual memory calls", fix, is_fatal=True)
        yield _check_link(card)
    except CudaError as error:
        yield Finding("CUDA", f"{card}: {error}", _CUDA_FIX, is_fatal=True)


def _check_link(card: Card) -> Finding:
    gbps = link.measure_gbps(card)  # first, since it wakes the link
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(card.uuid)
        width, most = pynvml.nvmlDeviceGetCurrPcieLinkWidth(handle), pynvml.nvmlDeviceGetMaxPcieLinkWidth(handle)
        rating = f"PCIe {pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle)} x{width}" + f" of x{most}" * (width < most)
    except pynvml.NVMLError:  # some containers and virtual machines withhold them
        width, most, rating = 0, 0, "width unknown"
    advice = (
        "Missed experts and long prompts wait for this link. If you can, put the card in the widest slot, with no "
        "riser, and check the slot's lanes and generation in the BIOS."
    )
    return Finding("Link", f"{card}: {rating}, {gbps:.1f} GB/s", advice * (width < most or gbps < SLOW_LINK_GBPS))


def _check_pinning(card: Card, wanted: int) -> Finding:
    try:
        pinned = pinning.measure_pinnable(card, wanted)
    except CudaError as error:
        return Finding("Pinning", f"not tried: {error}", _CUDA_FIX)
    is_limited, advice = pinned < wanted, []
    if is_limited:
        advice.append("Experts beyond that are copied from the model's files as they are needed, which is slower.")
    if "microsoft" in platform.release().lower():
        advice.append("Under WSL2, Windows pins half of the RAM at most, and often 1 GB. Raise `memory` in .wslconfig.")
    fact = f"the driver stops at {format_size(pinned)}" if is_limited else f"at least {format_size(pinned)}"
    return Finding("Pinning", fact, " ".join(advice), is_fatal=is_limited and not pinned)
