"""A machine, as far as placement cares. Rates are in GB/s of 10^9 bytes. The bounds are those of a rig file."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

Capability = tuple[int, int]


def _within(least: float, most: float, kind: str = "number") -> Any:
    expected = f"a {kind} from {least:,} to {most:,}, without quotes or a unit"
    return Field(strict=True, ge=least, le=most, description=expected)


def _printable(name: str) -> str:
    """Names are shown in terminals and logs, so they hold nothing that could drive one."""
    if not name.isprintable():
        raise ValueError
    return name


def _major_and_minor(value: Any) -> tuple[str, str]:
    major, _, minor = str(value).strip().partition(".")
    return major, minor or "0"


Whole = Annotated[int, BeforeValidator(lambda value: int(value) if type(value) is float and value % 1 == 0 else value)]


@dataclass(frozen=True)
class Host:
    ram_gib: Annotated[float, _within(1, 65536)]
    cores: Annotated[Whole, _within(1, 4096, "whole number")]
    ram_gbps: Annotated[float, _within(0.1, 10_000)]
    disk_gbps: Annotated[float, _within(0.01, 1000)]


@dataclass(frozen=True)
class Gpu:
    name: Annotated[
        str,
        StringConstraints(strip_whitespace=True, min_length=1, max_length=64),
        AfterValidator(_printable),
        Field(description="text in quotes, of 1 to 64 printable characters"),
    ]
    vram_mib: Annotated[Whole, _within(256, 1 << 20, "whole number")]
    capability: Annotated[
        tuple[Annotated[int, Field(ge=1, le=30)], Annotated[int, Field(ge=0, le=9)]],  # 86 is a slip for 8.6
        BeforeValidator(_major_and_minor),
        Field(description='a compute capability such as "8.6"'),
    ]
    sms: Annotated[Whole, _within(1, 1024, "whole number")]
    clock_ghz: Annotated[float, _within(0.1, 10)]
    memory_gbps: Annotated[float, _within(1, 100_000)]
    link_gbps: Annotated[float, _within(0.01, 2000)]
    used_mib: Annotated[Whole, _within(0, 1 << 20, "whole number")] = 0  # by the driver, a desktop and other programs
    uuid: Annotated[
        str,
        Field(pattern="^(?i-u:GPU-[0-9A-Z-]{1,60})$", description="the UUID that nvidia-smi -L shows"),
        AfterValidator(lambda uuid: "GPU-" + uuid[4:].lower()),
    ] = ""


@dataclass(frozen=True)
class Rig:
    host: Host
    gpus: tuple[Gpu, ...]  # in nvidia-smi's order


@dataclass(frozen=True)
class Network:
    gbps: Annotated[float, _within(0.001, 100)]
    latency_ms: Annotated[float, _within(0.001, 1000)]  # one way


@dataclass(frozen=True)
class Cluster:
    rigs: tuple[Rig, ...]  # by --node-rank
    network: Network


def rated_link_gbps(pcie_generation: int, lanes: int) -> float:
    """What copies reach: 26 GB/s on PCIe 4 x16."""
    return 26 * 2.0 ** (pcie_generation - 4) * lanes / 16
