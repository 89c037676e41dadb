import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.pack.spec import PackSpec
from benchmarks.pack.writer import write_pack
from benchmarks.planning.sample_rigs import RIGS, read_model
from strata_vllm.cli.main import main
from tests.support.mock_hub import MockHub
from tests.support.planning import pack_path
from tests.support.tiny_models import ARCHITECTURES, tiny_model

pytestmark = pytest.mark.xdist_group("planner")

PAIR = RIGS / "tight-pair.toml"


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture
def plan(capsys):
    def run(model, *flags, rig=PAIR):
        capsys.readouterr()
        main(["plan", str(model), "--rig", str(rig), *map(str, flags)])
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in flags else out

    return run


@pytest.fixture
def small(tmp_path):
    """With its draft in a file beside it."""
    write_pack(tmp_path / "m-Q8_0.gguf", PackSpec(layers=8, vocab=1024, mtp="separate"), header_only=True)
    return tmp_path / "m-Q8_0.gguf"


def test_the_installed_command_prints_json_and_imports_no_vllm_or_torch(state_home):
    script = Path(sys.executable).with_name("strata")
    command = [sys.executable, "-X", "importtime", script, "plan", pack_path("iq3_s"), "--json"]
    done = subprocess.run([*command, "--rig", RIGS / "fast-small-turing-big.toml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    answer = json.loads(done.stdout)
    [stage], [helper] = answer["stages"], answer["helpers"]
    assert (stage["gpu"], stage["layers"], stage["free_mib"]) == (0, [0, 47], 700) and stage["slots"] > 1000
    assert (helper["gpu"], helper["free_mib"], answer["idle"]) == (1, 700, []) and helper["slots"] > 10000
    assert answer["experts"] == {"ram_gib": pytest.approx(47.9, abs=0.1), "vram_only_gib": 0, "disk_gib": 0}
    assert answer["prefill_chunk"] == 8192 and answer["reasons"] and answer["version"] == 1
    assert all(answer["predicted"][key] > 0 for key in ("decode_tps", "prefill_tps", "request_s"))
    assert not {"vllm", "torch"} & set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert not state_home.exists()


def test_the_table_has_a_labelled_bar_for_each_card(plan, tmp_path):
    (rig := tmp_path / "rig.toml").write_text(PAIR.read_text().replace("RTX 3060", "[red]{0}%s"))
    flags = "--max_model_len=32K", "--strata_reserve", "1GiB,800MiB", "--strata-helpers", "none"
    table = plan(pack_path("q4_k_xl"), *flags, rig=rig)
    cards = re.findall(r"^GPU \d \((.+)\), ([\d,]+) MiB: stage.*\n  \[(.{72})\]\n  (.+)$", table, re.MULTILINE)
    assert {(name, labels.rpartition("reserve ")[2]) for name, _, _, labels in cards} == {
        ("RTX 5060 Ti", "1,024"),
        ("[red]{0}%s", "800"),
    }
    for _, total, bar, labels in cards:
        sizes = {letter: int(size.replace(",", "")) for letter, size in re.findall(r"(\S) [A-Za-z ]+ ([\d,]+)", labels)}
        total = int(total.replace(",", ""))
        assert set(sizes) == set(bar) and sum(sizes.values()) == pytest.approx(total, abs=len(sizes))
        assert bar.count("E") == pytest.approx(72 * sizes["E"] / total, abs=5)
    assert re.search(r"Decode .* tok/s  limited by .*\n  Prefill .* tok/s  limited by .*\n(.*\n)+Runners-up:", table)
    assert "32,768 tokens of context" in table and "stay on disk" in table


def test_a_state_folder_keeps_the_plan_and_a_damaged_one_is_reported(plan, small, tmp_path, capsys):
    flags = ("--json", "--strata-state-dir", tmp_path / "my_state")
    plan(small, *flags)
    assert "saved plan is kept" in plan(small, *flags)["reasons"][0]
    next((tmp_path / "my_state" / "plans").iterdir()).write_text("{")
    main(["plan", str(small), "--rig", str(PAIR), *map(str, flags)])
    assert re.match("Warning: The saved plan .* is damaged.* set aside", capsys.readouterr().err)


def test_a_draft_is_found_beside_the_model_or_where_the_flag_says(plan, small, tmp_path):
    def draft_mib(*flags):
        return plan(small, "--json", *flags)["stages"][-1]["draft_mib"]

    assert draft_mib("--strata-draft-tokens", 2) > 100 and draft_mib("--strata-mtp", "off") == 0
    moved = small.with_name(f"mtp-{small.name}").rename(tmp_path / "elsewhere.bin")
    assert draft_mib() == 0 and draft_mib("--strata-mtp", moved) > 100


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--strata-split", "8"], "--strata-split: there is no layer 8"),
        (["--strata-mtp", "none.gguf"], "--strata-mtp: there is no file"),
        (["--strata-state-dir", ""], "--strata-state-dir: the path is empty"),
        (["--rig", "none.toml"], "Cannot read the rig file none.toml"),
        (["--strata-gpus", "0:2GiB"], "MiB too little"),
    ],
)
def test_bad_input_ends_with_a_message(plan, small, flags, message):
    with pytest.raises(SystemExit, match=f"^strata plan: .*{message}"):
        plan(small, *flags)


def test_a_missing_model_ends_with_a_message(plan):
    with pytest.raises(SystemExit, match="There is no file or folder"):
        plan("models/none.gguf")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("form", ["folder", "quantized"])
def test_every_family_is_split_as_told(plan, architecture, form):
    model = read_model(path := getattr(tiny_model(architecture), form))
    stages = plan(path, "--json", "--strata-split", 2)["stages"]
    assert [stage["layers"] for stage in stages] == [[0, 1], [2, len(model.layers) - 1]]


def test_a_gguf_repository_is_planned_from_its_headers(plan, small, tmp_path_factory, monkeypatch):
    hub = MockHub(tmp_path_factory.mktemp("hub"), monkeypatch)
    for file in small.parent.glob("*.gguf"):
        (hub.repository("o/r") / file.name).symlink_to(file)
    assert plan("o/r:Q8_0", "--json") == plan(small, "--json")
    assert hub.reads == [1 << 20] * 2  # the model's and its draft's
    assert plan(small, "--json", "--strata-mtp", "o/r")["draft_tokens"] > 0
    assert not hub.downloaded()


def test_a_safetensors_repository_is_planned_from_its_headers(plan, tmp_path, monkeypatch):
    hub, folder = MockHub(tmp_path, monkeypatch), tiny_model("qwen3moe").folder
    shutil.copytree(folder, hub.repository("o/r"), dirs_exist_ok=True)
    assert plan("o/r", "--json")["stages"] == plan(folder, "--json")["stages"]
    assert sum(hub.reads) < (folder / "model.safetensors").stat().st_size / 10
    assert not hub.downloaded()


def test_yarn_stretches_the_context_that_may_be_planned(plan, small):
    yarn = json.dumps({"text_config": {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}})
    with pytest.raises(SystemExit, match="the model's context is 262,144"):
        plan(small, "--max-model-len", "300K")
    assert plan(small, "--max-model-len", "300K", "--hf-overrides", yarn, "--json")["stages"]
    with pytest.raises(SystemExit, match="the model's context is 524,288"):
        plan(small, "--max-model-len", "600K", "--hf-overrides", yarn)
    with pytest.raises(SystemExit, match="--hf-overrides is not valid JSON"):
        plan(small, "--hf-overrides", "{rope_type: yarn}")


def test_several_machines_are_planned_as_stages_or_as_replicas(capsys):
    command = ["plan", str(pack_path("iq3_s")), "--rig", str(RIGS / "two-pcs.toml"), "--json"]
    main(command)
    staged = json.loads(capsys.readouterr().out)
    main([*command, "--data-parallel-size", "2"])
    replicas = json.loads(capsys.readouterr().out)

    assert [stage["node"] for stage in staged["stages"]] == [0, 1] and len(staged["nodes"]) == 2
    assert [[stage["name"] for stage in plan["stages"]] for plan in replicas] == [["RTX 4070"], ["RTX 5060 Ti"]]
