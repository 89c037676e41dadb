"""What names say of GGUF files: their quant, and whether they are pieces. What a file is, its header says."""

import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from strata_vllm.formats.gguf.shards import shard_names
from strata_vllm.formats.quoting import quote, quote_all

MAX_LISTED = 60
_USUAL_COMPANION = re.compile(r"^(mtp|ple|dflash|eagle3?)-|mmproj|imatrix\.gguf$|^imatrix", re.IGNORECASE)
_PIECE = re.compile(r"(?P<whole>.+\.gguf)(?:\.part\d+of(?P<count>\d{1,3})|-split-[a-z]{1,2}|\.\d{2,3})", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d|B?FP?16|FP?32|[MN][XV]FP4)(?:_[a-z\d]+)*(?![a-z\d])", re.IGNORECASE
)


def first_shards(files: Iterable[str]) -> list[str]:
    """Of each GGUF, whether or not that shard is among the files."""
    ggufs = (file for file in files if file.lower().endswith(".gguf") and PurePosixPath(file).name[0] != ".")
    return sorted({shard_names(file)[0] for file in ggufs})


def is_named_as_draft(file: str) -> bool:
    return PurePosixPath(file.lower()).name.startswith("mtp-")


def draft_bulk(file: str) -> tuple[int, bool]:
    """Least for the fewest bits, and then for a file with no embedding and head of its own."""
    bits = re.search(r"\d+", quant_name(file)) if _QUANT.search(file) else None
    return int(bits[0]) if bits else 32, "shared" not in file.lower()


def is_named_as_tower(file: str) -> bool:
    return "mmproj" in PurePosixPath(file.lower()).name


def tower_rank(file: str) -> tuple[int, str]:
    """Least for 16 bits, in which towers are trained, and then for more."""
    return {"bf16": 0, "f16": 1, "f32": 2}.get(quant_name(PurePosixPath(file).name).lower(), 3), file


def is_named_as_quant(folder: str) -> bool:
    return bool(_QUANT.search(folder))


def quant_name(model: str) -> str:
    """The last quant name in the path, so the file's own comes before its folder's. Failing that, the path."""
    return [model, *_QUANT.findall(model)][-1]


def list_quants(ggufs: list[str]) -> str:
    """To choose from. It is only a hint, so no header is fetched for it."""
    likely = [file for file in ggufs if not _USUAL_COMPANION.search(PurePosixPath(file).name)]
    return quote_all(sorted({quant_name(file) for file in likely or ggufs}), MAX_LISTED)


def quant_matches(ggufs: list[str], quant: str) -> Iterator[list[str]]:
    """The files that match in each way, closest first. Whole names only: Q4_K is not Q4_K_M."""
    for name_of in (
        str,
        lambda file: PurePosixPath(file).name,
        lambda file: PurePosixPath(file).parent.name,
        quant_name,
        lambda file: quant_name(file).lower().removeprefix("ud-"),
    ):
        if matches := [file for file in ggufs if name_of(file).lower() == quant.lower()]:
            yield matches


def pieces_by_whole(files: Iterable[str]) -> dict[str, list[str]]:
    """Some publishers cut a large GGUF at any byte, as NAME.gguf.part1of2. Pieces that should be there are listed."""
    found: dict[str, list[str]] = {}
    for match in filter(None, map(_PIECE.fullmatch, sorted(files))):
        whole, count = match["whole"], match["count"]
        numbered = [f"{whole}.part{number}of{count}" for number in range(1, int(count or 0) + 1)]
        found[whole] = numbered if match[0] in numbered else [*found.get(whole, ()), match[0]]
    return found


def how_to_join(whole: str, pieces: list[str]) -> str:
    command = f"cat {shlex.join(pieces)} > {shlex.quote(whole)}"
    is_fit = command.isprintable() and len(pieces) <= 12
    return f"Join them, in order, and give the result: {command if is_fit else f'use cat to make {quote(whole)}.'}"
