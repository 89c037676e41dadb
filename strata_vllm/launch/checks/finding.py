"""The outcome of one check."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    topic: str
    fact: str
    advice: str = ""  # none if all is well
    is_fatal: bool = False  # a server would not start, or would not use the GPU

    @property
    def verdict(self) -> str:
        return "FAIL" if self.is_fatal else "warn" if self.advice else "ok"
