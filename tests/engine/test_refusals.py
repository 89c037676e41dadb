"""What counts as a refusal, and which one is kept. tests/serving/test_endings.py has the servers."""

import pydantic
import pytest
from vllm.renderers.chat_utils.chat_template import validate_chat_template
from vllm.utils.argparse_utils import FlexibleArgumentParser, human_readable_int

from strata_vllm.errors import StrataError
from strata_vllm.system import refusals


def error_of(function, *args):
    with pytest.raises(Exception) as raised:
        function(*args)
    return raised.value


def test_a_refusal_is_found_inside_another_error():
    wrapped = RuntimeError("A worker failed.")
    wrapped.__cause__ = StrataError("Too small.")

    assert refusals.reason_in(wrapped, is_starting=False) == "Too small."


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ((validate_chat_template, "absent.jinja"), "absent.jinja"),
        ((FlexibleArgumentParser().parse_args, ["serve", "--config"]), "No config file specified"),
        (
            (pydantic.TypeAdapter(dict[str, int]).validate_python, {"size": "x"}),
            "size: Input should be",
        ),
    ],
)
def test_vllms_checks_refuse_only_a_start(call, words):
    assert words in refusals.reason_in(error_of(*call), is_starting=True)
    assert refusals.reason_in(error_of(*call), is_starting=False) is None


def test_an_error_that_nobody_meant_is_no_refusal():
    assert refusals.reason_in(error_of(human_readable_int, "x"), is_starting=True) is None


def test_the_first_reason_stands(tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_REFUSAL_FILE", str(tmp_path / "refusal" / "reason"))
    assert isinstance(refusals.why_ended(), refusals.EngineEnded)

    refusals.report("The cause.")
    refusals.report("A consequence.")

    assert repr(refusals.why_ended()) == repr(StrataError("The cause."))
    assert [path.name for path in tmp_path.iterdir()] == ["refusal"]
