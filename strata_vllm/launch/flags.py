"""Typed settings whose fields are also flags of the command line."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from strata_vllm.errors import StrataError


@dataclass(frozen=True)
class Flag:
    metavar: str
    help: str
    read: Callable[[str], Any] = str  # from the text to what pydantic can check
    unset_by: tuple[str, ...] = ()  # words for None
    is_not: str = ""  # ends the message for a value that pydantic refuses
    is_planned: bool = False  # `strata plan` takes it too


class Flags(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    prefix: ClassVar[str] = ""

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Each value is read as it would be typed. None is a flag left out."""
        texts = {str(name).replace("-", "_"): _as_typed(value) for name, value in given.items() if value is not None}
        if unknown := texts.keys() - cls.model_fields.keys():
            raise StrataError(f"Strata has no setting {min(unknown)!r}. `vllm serve --help=strata` lists them.")
        try:
            return cls.model_validate(texts)
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            cause = fault.get("ctx", {}).get("error") or f"{texts[name]!r} is not {cls._flag(name).is_not}."
            raise StrataError(f"{cls.spell(name)}: {cause}") from error

    @classmethod
    def spell(cls, name: str) -> str:
        return f"--{cls.prefix}{name}".replace("_", "-")

    @classmethod
    def add_to(cls, parser: argparse._ActionsContainer, only_planned: bool = False) -> None:
        for name in cls.model_fields:
            if (flag := cls._flag(name)).is_planned or not only_planned:
                parser.add_argument(cls.spell(name), metavar=flag.metavar, help=flag.help)

    @classmethod
    def given_in(cls, args: argparse.Namespace) -> dict[str, str]:
        given = {name: getattr(args, cls.prefix + name, None) for name in cls.model_fields}
        return {name: text for name, text in given.items() if text is not None}

    @classmethod
    def _flag(cls, name: str) -> Flag:
        return next(each for each in cls.model_fields[name].metadata if isinstance(each, Flag))

    @field_validator("*", mode="before")
    @classmethod
    def _read(cls, text: str, info: ValidationInfo) -> Any:
        flag, text = cls._flag(str(info.field_name)), text.strip()
        return None if text.lower() in flag.unset_by else flag.read(text)


def _as_typed(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
