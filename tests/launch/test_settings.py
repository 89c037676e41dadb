from pathlib import Path

import pytest

from strata_placement.sizes import GIB, MIB
from strata_vllm.errors import StrataError
from strata_vllm.launch import request, version
from strata_vllm.launch.settings import GpuChoice, Settings


def test_defaults(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    settings = Settings.parse({})
    assert (settings.gpus, settings.cache, settings.reserve) == (None, None, (700 * MIB,))
    assert settings.state_dir == tmp_path / "strata"


def test_values_as_yaml_and_python_give_them(tmp_path):
    settings = Settings.parse({"gpus": 1, "cache": "AUTO", "reserve": 0, "state-dir": tmp_path})
    assert (*settings.gpus, settings.cache, *settings.reserve, settings.state_dir) == (
        GpuChoice("1"),
        None,
        0,
        tmp_path,
    )
    assert Settings.parse({"gpus": "GPU-1f: 11.5 gb"}).gpus == (GpuChoice("GPU-1f", 23 * GIB // 2),)
    assert Settings.parse({"cpu-share": "40%"}).cpu_share == Settings.parse({"cpu_share": 0.4}).cpu_share == 0.4
    assert Settings.parse({"mtp": False}).mtp == Settings.parse({"mtp": " Off"}).mtp == "off"
    sizes = [Settings.parse({"disk-cache": text}).disk_cache for text in ("20 gb", " OFF", False, 0)]
    assert sizes == [20 * GIB, None, None, None]
    sizes = [Settings.parse({"ram-cache": text}).ram_cache for text in ("2 gb", " OFF", False, 0, "auto", None)]
    assert sizes == [2 * GIB, 0, 0, 0, None, None]
    counts = [Settings.parse({"kv-resident": text}).kv_resident for text in ("32K", 4096, " ALL", "Auto")]
    assert counts == [32768, 4096, "all", None]
    drafting = Settings.parse({"mtp": "~/d.gguf", "draft-tokens": 2, "draft_min_p": "50%"})
    assert (drafting.mtp, drafting.draft_tokens, drafting.draft_min_p) == (str(Path.home() / "d.gguf"), 2, 0.5)


def test_lists_and_switches():
    settings = Settings.parse({"gpus": [0, 1], "reserve": (0, "5GiB"), "mtp": True, "helpers": False, "trace": "off"})
    assert settings == Settings.parse({"gpus": "0,1", "reserve": "0MiB,5GiB", "mtp": "auto", "helpers": "none"})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"gpus": "0:24"}, "--strata-gpus: '24' has no unit"),
        ({"gpus": "0,,1"}, "index or UUID"),
        ({"split": "3,2"}, "--strata-split: '3,2' leaves a stage with no layer"),
        ({"workload": "code"}, "--strata-workload: 'code' is not a choice"),
        ({"max_num_seqs": 2}, "no setting 'max_num_seqs'"),
        ({"gpus": "24GiB"}, "index or UUID"),
        ({"cache": "lots"}, "--strata-cache: 'lots' is not a size"),
        ({"cpu_share": "40"}, "--strata-cpu-share: '40' is not a share"),
        ({"cpu_share": "nan"}, "not a share"),
        ({"cpu_threads": 0}, "not a number of threads"),
        ({"draft_tokens": 8}, "--strata-draft-tokens: '8' is not a number of drafts. Write auto, or 0 to 7"),
        ({"draft_min_p": 1.5}, "not a probability"),
        ({"disk_cache": 20}, "--strata-disk-cache: '20' has no unit"),
        ({"ram_cache": "8"}, "--strata-ram-cache: '8' has no unit"),
        ({"kv_resident": "1GiB"}, "--strata-kv-resident: '1GiB' is not a number of tokens. Write auto, all"),
        ({"kv_resident": 0}, "not a number of tokens"),
        ({"disk_cache": "20k"}, "under 1 MiB"),
        ({"reserve": "0,5GiB"}, "--strata-reserve: '0,5GiB' is ambiguous.* 0.5GiB"),
        ({"reserve": "1GiB,1,024 mb"}, "ambiguous"),
        ({"gpus": "0:11,5GiB,1"}, "ambiguous.* 11.5GiB"),
        ({"ram": "31,5G"}, "ambiguous"),
        ({"cpu_share": "0,5"}, "decimal point"),
        ({"profile": False}, "takes a path, not 'False'"),
        ({"cash": "1G"}, "no setting 'cash'"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(StrataError, match=message):
        Settings.parse(given)


@pytest.mark.parametrize(
    ("words", "is_asked"),
    [
        ('serve m --additional-config {"strata":{}}', True),
        ("serve m --additional-config.strata.gpus 0", True),
        ('serve m --additional-config {"other":"strata"}', False),
        ("serve m --plugin strata", True),
        ("serve --plugin=strata m", True),
        ("serve --help=strata", True),
        ("serve --config with.yaml", True),
        ("serve --config=with.yaml", True),
        ("serve --config broken.yaml", True),
        ("serve m --plug strata", True),
        ("serve --config without.yaml", False),
        ("serve --config absent.yaml", False),
        ("serve strata --help", False),
    ],
)
def test_strata_is_asked_for_only_by_name(words, is_asked, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "with.yaml").write_bytes(b"\xef\xbb\xbfplugin: strata\r\n")
    (tmp_path / "broken.yaml").write_text("Plugin: strata\n\tport: 1")
    (tmp_path / "without.yaml").write_text("port: 1\n")
    monkeypatch.setattr("sys.argv", ["vllm", *words.split()])
    assert request.is_asked_on_command_line() == is_asked


def test_another_vllm_is_refused_with_the_fix(monkeypatch):
    assert version.is_supported()
    monkeypatch.setattr(version, "version", lambda name: "0.35.1")
    monkeypatch.setattr("sys.argv", ["vllm", "serve", "m", "--plugin", "strata"])
    assert not version.is_supported()
    with pytest.raises(SystemExit, match=r"0\.35\.1 is installed.*pip install"):
        version.refuse_when_asked()
