"""Cards by the names that a shopper knows, with their makers' figures, and a PC to put them in."""

import re
from collections.abc import Sequence

from strata_placement.errors import PlanError
from strata_placement.options import MOST_CARDS
from strata_placement.rig import Gpu, Host, Rig, rated_link_gbps
from strata_placement.sizes import GIB, format_size

SYSTEM_GIB, USUAL_RAM, LEAST_RAM, MOST_RAM = 2, 64 * GIB, 4 * GIB, 4096 * GIB
_GENERATIONS = {"20": ((7, 5), 3), "30": ((8, 6), 4), "40": ((8, 9), 4), "50": ((12, 0), 5)}  # capability, and PCIe

# Name, MiB, SMs, boost GHz, GB/s, PCIe lanes. Of one name's sizes, the first is meant unless another is given.
_CARDS = (
    ("2060", 6144, 30, 1.68, 336, 16),
    ("2060", 12288, 34, 1.65, 336, 16),
    ("2070", 8192, 36, 1.62, 448, 16),
    ("2080", 8192, 46, 1.71, 448, 16),
    ("2080 Ti", 11264, 68, 1.55, 616, 16),
    ("3050", 8192, 20, 1.78, 224, 8),
    ("3050", 6144, 18, 1.47, 168, 8),
    ("3060", 12288, 28, 1.78, 360, 16),
    ("3060", 8192, 28, 1.78, 240, 16),
    ("3060 Ti", 8192, 38, 1.67, 448, 16),
    ("3070", 8192, 46, 1.73, 448, 16),
    ("3070 Ti", 8192, 48, 1.77, 608, 16),
    ("3080", 10240, 68, 1.71, 760, 16),
    ("3080", 12288, 70, 1.71, 912, 16),
    ("3080 Ti", 12288, 80, 1.67, 912, 16),
    ("3090", 24576, 82, 1.7, 936, 16),
    ("3090 Ti", 24564, 84, 1.86, 1008, 16),
    ("4060", 8188, 24, 2.46, 272, 8),
    ("4060 Ti", 16380, 34, 2.54, 288, 8),
    ("4060 Ti", 8188, 34, 2.54, 288, 8),
    ("4070", 12282, 46, 2.48, 504, 16),
    ("4070 SUPER", 12282, 56, 2.48, 504, 16),
    ("4070 Ti", 12282, 60, 2.61, 504, 16),
    ("4070 Ti SUPER", 16376, 66, 2.61, 672, 16),
    ("4080", 16376, 76, 2.51, 717, 16),
    ("4080 SUPER", 16376, 80, 2.55, 736, 16),
    ("4090", 24564, 128, 2.52, 1008, 16),
    ("5060", 8151, 30, 2.5, 448, 8),
    ("5060 Ti", 16311, 36, 2.57, 448, 8),
    ("5060 Ti", 8151, 36, 2.57, 448, 8),
    ("5070", 12227, 48, 2.51, 672, 16),
    ("5070 Ti", 16303, 70, 2.45, 896, 16),
    ("5080", 16303, 84, 2.62, 960, 16),
    ("5090", 32607, 170, 2.41, 1792, 16),
)
_NAME = re.compile(r"(?:nvidia)?(?:geforce)?(?:rtx)?(\d{4}(?:ti)?(?:super)?)(?:(\d{1,2})g(?:i?b)?)?", re.ASCII)


def find_card(text: str, most_lanes: int = 16) -> Gpu:
    """From a name such as 3090, "RTX 4060 Ti 8GB" or 4070ti-super."""
    match = _NAME.fullmatch(re.sub(r"[\s_:()-]", "", text.lower()))
    named = [card for card in _CARDS if match and card[0].replace(" ", "").lower() == match[1]]
    if not (match and named):
        known = ", ".join(dict.fromkeys(name for name, *_ in _CARDS))
        raise PlanError(f"--gpu: {text[:40]!r} is none of the RTX {known}. For another card, write a rig file.")
    sizes = {round(card[1] / 1024): card for card in named}
    if match[2] and int(match[2]) not in sizes:
        raise PlanError(f"--gpu: the RTX {named[0][0]} has {' or '.join(map(str, sizes))} GB, not {match[2]}.")
    name, vram_mib, sms, clock_ghz, memory_gbps, lanes = sizes[int(match[2])] if match[2] else named[0]
    capability, generation = _GENERATIONS[name[:2]]
    link_gbps = rated_link_gbps(generation, min(lanes, most_lanes))
    return Gpu(f"RTX {name}", vram_mib, capability, sms, clock_ghz, memory_gbps, link_gbps)


def shoppers_rig(names: Sequence[str], ram: int = USUAL_RAM) -> Rig:
    """A desktop has 16 lanes, which two cards halve. More get four each. `ram` is what is installed."""
    if len(names) > MOST_CARDS:
        raise PlanError(f"--gpu is given {len(names)} times. Name 1 to {MOST_CARDS} cards.")
    if not LEAST_RAM <= ram <= MOST_RAM:
        raise PlanError(f"--ram is {format_size(ram)}. Give the installed RAM, from 4GiB to 4TiB.")
    lanes = 16 // len(names) if len(names) <= 2 else 4
    host = Host(ram / GIB - SYSTEM_GIB, cores=8, ram_gbps=70, disk_gbps=5)
    return Rig(host, tuple(find_card(name, lanes) for name in names))


def assumptions(rig: Rig) -> str:
    host = rig.host
    cards = ", ".join(
        f"{gpu.name} of {gpu.vram_mib / 1024:.0f} GB on a {gpu.link_gbps:g} GB/s link" for gpu in rig.gpus
    )
    return (
        f"Assumed: {cards}; {host.ram_gib:g} GiB of RAM free, at {host.ram_gbps:g} GB/s; {host.cores} cores; a disk "
        f"of {host.disk_gbps:g} GB/s. A rig file can say otherwise."
    )
