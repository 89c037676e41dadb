"""This machine as a rig."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil
import pynvml

from strata_placement.cards import choose_cards
from strata_placement.options import GpuChoice, PlanOptions
from strata_placement.rig import Gpu, Host, Rig, rated_link_gbps
from strata_placement.sizes import GIB, MIB
from strata_vllm.device import cards, machine
from strata_vllm.errors import StrataError
from strata_vllm.launch.probing import host_speeds, link
from strata_vllm.launch.probing.cuda import CudaError

SERVER_RAM = GIB  # the most of this process that counts as the server's: it may be a user's own program
USUAL_HOST_GBPS = 45.0, 3.0  # of RAM and of the disk
USUAL_CARD = 46, 2.5, 500.0, 25.0  # SMs, their GHz, and the GB/s of its memory and its link


def probe_rig(disk_folder: Path) -> Rig:
    """Every card, so that places in the rig are nvidia-smi's indices. Those hidden from CUDA are left untouched."""
    visible = cards.visible_cards()
    if not visible:
        raise StrataError(
            "No NVIDIA GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "or describe a machine in a rig file and give it to `strata plan --rig`."
        )
    gpus = tuple(_probe_gpu(card, may_measure=card in visible) for card in cards.list_cards())
    speeds = host_speeds.ram_gbps(machine.allowed_threads()), host_speeds.disk_gbps(disk_folder)
    return Rig(_host(*map(_rounded, speeds)), gpus)


def unmeasured_rig() -> Rig:
    """This machine's sizes, with a common desktop's speeds."""
    gpus = (
        Gpu(card.name[:64], card.total_bytes // MIB, card.capability, *USUAL_CARD, _used_mib(card), card.uuid)
        for card in (cards.list_cards() if cards.visible_cards() else ())
    )
    return Rig(_host(*USUAL_HOST_GBPS), tuple(gpus))


def among_visible(rig: Rig, options: PlanOptions) -> PlanOptions:
    """The options, held to the cards of CUDA_VISIBLE_DEVICES."""
    visible = [card.index for card in cards.visible_cards()]
    options = replace(options, gpus=options.gpus or tuple(GpuChoice(str(index)) for index in visible) or None)
    if hidden := [card for card in choose_cards(rig, options) if card.index not in visible]:
        raise StrataError(f"--strata-gpus names {hidden[0]}, which CUDA_VISIBLE_DEVICES hides. Change one of them.")
    return options


def disk_folder(model: Path) -> Path:
    """Where the model's disk can be timed, or failing that another."""
    folders = [model if os.path.isdir(model) else model.parent] * os.path.exists(model) + [Path.home()]
    return next((folder for folder in folders if os.access(folder, os.W_OK)), None) or Path(tempfile.gettempdir())


def with_ram_before_start(rig: Rig, mapped_bytes: int) -> Rig:
    """As it was before this process, which a plan counts as the server's, and before the model was put in it."""
    own = psutil.Process().memory_info()
    ram = machine.available_ram() + min(own.rss - own.shared, SERVER_RAM) + mapped_bytes
    return replace(rig, host=replace(rig.host, ram_gib=round(ram / GIB, 1)))


def _host(ram_gbps: float, disk_gbps: float) -> Host:
    return Host(max(1.0, round(machine.available_ram() / GIB, 1)), machine.allowed_threads(), ram_gbps, disk_gbps)


def _used_mib(card: cards.Card) -> int:
    return (card.total_bytes - card.free_bytes()) // MIB


def _probe_gpu(card: cards.Card, may_measure: bool) -> Gpu:
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(card.uuid)
        used_mib = _used_mib(card)  # before the link's probe takes any
        try:
            sms, sm_mhz, bus_bits, memory_mhz = _figures(card, handle)
        except pynvml.NVMLError:  # some containers and virtual machines withhold them
            if not may_measure:
                raise
            sms, sm_mhz, bus_bits, memory_mhz = link.read_figures(card)
        return Gpu(
            name=card.name[:64],
            vram_mib=card.total_bytes // MIB,
            capability=card.capability,
            sms=sms,
            clock_ghz=sm_mhz / 1000,
            memory_gbps=round(2 * bus_bits / 8 * memory_mhz / 1000),
            link_gbps=_rounded(link.measure_gbps(card) if may_measure else _rated_link_gbps(handle)),
            used_mib=used_mib,
            uuid=card.uuid,
        )
    except pynvml.NVMLError as error:
        raise StrataError(f"NVML cannot describe {card}: {error}. Write its figures in a rig file instead.") from error
    except CudaError as error:
        raise StrataError(
            f"The link of {card} cannot be timed: {error}. Close other programs on the card, "
            "hide it with CUDA_VISIBLE_DEVICES, or write its figures in a rig file."
        ) from error


def _figures(card: cards.Card, handle: object) -> tuple[int, int, int, int]:
    cores_per_sm = 64 if card.capability[0] == 7 or card.capability in ((6, 0), (8, 0)) else 128
    return (
        pynvml.nvmlDeviceGetNumGpuCores(handle) // cores_per_sm,
        pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM),
        pynvml.nvmlDeviceGetMemoryBusWidth(handle),
        pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM),
    )


def _rated_link_gbps(handle: object) -> float:
    generation = pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle)
    return rated_link_gbps(generation, pynvml.nvmlDeviceGetCurrPcieLinkWidth(handle))


def _rounded(gbps: float) -> float:
    return max(0.1, round(gbps, 1))
