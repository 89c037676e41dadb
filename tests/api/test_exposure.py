"""What a command line leaves open to other machines."""

import os
from argparse import Namespace
from unittest import mock

import pytest
from vllm.config import DeviceConfig
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.usage import usage_lib
from vllm.utils.argparse_utils import FlexibleArgumentParser

from strata_vllm.api import defaults, exposure
from strata_vllm.errors import StrataError


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def parser():
    with mock.patch.object(DeviceConfig, "__post_init__", lambda self: None):  # it looks for a GPU
        return make_arg_parser(FlexibleArgumentParser())


@pytest.mark.parametrize(
    ("line", "host", "reasoning_parser"),
    [
        ("--plugin strata", "127.0.0.1", None),
        ('--additional-config {"strata":{}}', "127.0.0.1", None),
        ("--plugin strata --host 0.0.0.0 --reasoning-parser none", "0.0.0.0", ""),
        ("--port 1", None, ""),
    ],
)
def test_the_host_is_loopback_only_under_strata(parser, line, host, reasoning_parser):
    args = parser.parse_args(line.split())
    assert (args.host, args.reasoning_parser) == (host, reasoning_parser)


@pytest.mark.parametrize(("given", "reports"), [({}, False), ({"VLLM_NO_USAGE_STATS": "0"}, True)])
def test_usage_is_reported_only_when_the_user_asks(monkeypatch, tmp_path, given, reports):
    monkeypatch.setattr(usage_lib, "_USAGE_STATS_ENABLED", None)
    monkeypatch.setattr(usage_lib, "_USAGE_STATS_DO_NOT_TRACK_PATH", tmp_path / "none")
    os.environ.clear()
    os.environ.update(given)
    exposure.keep_engine_private()
    assert usage_lib.is_usage_stats_enabled() == reports


@pytest.mark.parametrize(
    ("line", "cause"),
    [(["--api-key", ""], "is empty"), (["--api-key", "clé"], "ASCII"), (["--api-key", "a", "--grpc"], "--grpc")],
)
def test_a_key_that_cannot_work_is_refused(parser, line, cause):
    with pytest.raises(StrataError, match=cause):
        exposure.refuse_unguarded(parser.parse_args(line))


@pytest.mark.parametrize("names", [None, ["local"]])
def test_any_model_name_will_do_unless_one_is_given(names):
    from vllm import envs

    os.environ.pop("VLLM_SKIP_MODEL_NAME_VALIDATION", None)
    defaults.accept_any_model_name(Namespace(served_model_name=names))
    assert (names is None) == envs.VLLM_SKIP_MODEL_NAME_VALIDATION
