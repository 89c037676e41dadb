import tomllib
from pathlib import Path

import pytest

from strata_vllm.cli.main import main


def test_the_version_is_the_projects(capsys):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]

    with pytest.raises(SystemExit, match="0"):
        main(["--version"])

    assert capsys.readouterr().out == f"strata {project['version']}\n"
