"""vLLM's own parser reads each command line, so that a renamed flag cannot slip past its refusal."""

import shlex

import pytest
from vllm.config import DeviceConfig
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from strata_vllm.errors import StrataError
from strata_vllm.launch.unsupported import _ARGUMENTS, refuse_unsupported


@pytest.fixture(scope="module")
def parse():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DeviceConfig, "__post_init__", lambda self: None)  # it looks for a GPU
        patch.setattr("vllm.engine.arg_utils.load_general_plugins", lambda: None)
        parser = make_arg_parser(FlexibleArgumentParser())
    return lambda line: parser.parse_args(shlex.split(line))


def test_vllm_has_every_argument_that_is_refused(parse):
    assert _ARGUMENTS.keys() <= vars(parse("")).keys()


@pytest.mark.parametrize(
    "line",
    [
        "",
        "--enforce-eager --no-async-scheduling --enable-chunked-prefill --language-model-only -O3",
        "--limit-mm-per-prompt.image 5 --limit-mm-per-prompt.video.count 0",
        "-cc.mode 0 -cc.cudagraph_mode NONE",
        "--spec-method ngram --spec-tokens 2",
    ],
)
def test_what_works_is_let_through(parse, line):
    assert refuse_unsupported(parse(line)) is None


@pytest.mark.parametrize(
    "line",
    [
        "--tensor-parallel-size 2",
        "--data-parallel-rank 1",
        "--data-parallel-start-rank 1",
        "--data-parallel-backend ray",
        "--prefill-context-parallel-size 2",
        "--enable-expert-parallel",
        "--distributed-executor-backend ray",
        "--enable-lora",
        "--lora-modules name=folder",
        "--enable-tower-connector-lora",
        "--enable-prefill-hold",
        "--release-weight-page-cache",
        "--model-share-config {}",
        """--attention-config '{"hisparse_config": {"auto_total_host_mem_gib": 8}}'""",
        "--enable-sleep-mode",
        "--cpu-offload-gb 4",
        "--offload-backend prefetch",
        "--runner pooling",
        "--model-impl transformers",
        """--limit-mm-per-prompt '{"video": 1}'""",
        """--limit-mm-per-prompt '{"video": {"width": 512}}'""",
        """--compilation-config '{"mode": 3}'""",
        """--compilation-config '{"cudagraph_mode": "PIECEWISE"}'""",
        "--spec-method eagle",
        "--spec-model draft --spec-tokens 2",
    ],
)
def test_the_rest_is_refused_by_name(parse, line):
    with pytest.raises(StrataError, match=f"{line.split()[0]}[ )].*with Strata"):
        refuse_unsupported(parse(line))


@pytest.mark.parametrize("name", ["VLLM_BATCH_INVARIANT", "VLLM_USE_RUST_FRONTEND"])
def test_a_variable_that_cannot_work_is_refused_by_name(parse, monkeypatch, name):
    args = parse("")
    monkeypatch.setenv(name, "1")
    with pytest.raises(StrataError, match=f"{name} does not work"):
        refuse_unsupported(args)
