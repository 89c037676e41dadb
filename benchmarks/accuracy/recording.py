"""An engine's answers on one pack, as a JSON file."""

import json
import operator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from benchmarks.accuracy.cases import Answers
from benchmarks.pack.spec import PackSpec

FORMAT = 1
REFERENCES = Path(__file__).parents[1] / "references"
FINGERPRINT_STRIDE = 4_000_037


@dataclass(frozen=True)
class Recording:
    spec: PackSpec
    engine: str
    fingerprint: str  # empty if the pack's file was not at hand
    answers: Answers

    def save(self, path: Path) -> None:
        head = {"format": FORMAT, "spec": asdict(self.spec), "engine": self.engine, "fingerprint": self.fingerprint}
        answers = {
            phase: [{token: round(value, 4) for token, value in step.items()} for step in steps]
            for phase, steps in self.answers.items()
        }
        text = json.dumps({**head, "answers": answers}, separators=(",", ":"))
        path.write_text(text.replace("},", "},\n") + "\n")  # a line for each position

    @classmethod
    def load(cls, path: Path) -> Self:
        data = json.loads(path.read_text())
        if data.get("format") != FORMAT:
            raise ValueError(f"{path} is not a recording of format {FORMAT}")
        answers = {
            phase: [{int(token): value for token, value in step.items()} for step in steps]
            for phase, steps in data["answers"].items()
        }
        return cls(PackSpec(**data["spec"]), data["engine"], data["fingerprint"], answers)


def reference_path(kind: str) -> Path:
    return REFERENCES / f"{kind}.json"


def fingerprint(pack: Path) -> str:
    """Bytes sampled across the file. A hash would not do: rare last bits differ between CPUs and numpy versions."""
    sample = bytearray()
    with pack.open("rb") as file:
        # Counted from the end, so that the header's length does not matter.
        for offset in range(pack.stat().st_size - 1, 0, -FINGERPRINT_STRIDE):
            file.seek(offset)
            sample += file.read(1)
    return sample.hex()


def same_pack(first: str, second: str) -> bool:
    """Whether two fingerprints differ by no more than rounding explains."""
    a, b = bytes.fromhex(first), bytes.fromhex(second)
    return sum(map(operator.eq, a, b)) >= 0.97 * max(len(a), len(b))
