"""The tower against transformers', and its files: where they are found, and which are refused."""

import json
import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.planning.sample_rigs import RIGS
from strata_vllm.cli.main import main
from strata_vllm.errors import StrataError
from strata_vllm.launch.finding.locate import open_checkpoint
from strata_vllm.launch.finding.tower import with_tower
from strata_vllm.models.common import tower as described
from strata_vllm.pictures import decoding, tower
from strata_vllm.pictures.tower import TowerRunner
from tests.gguf.editing import Kind, editable
from tests.support.mock_hub import MockHub
from tests.support.tiny_models import tiny_model
from tests.support.tiny_pictures import MOST_TOKENS, QUESTIONS, as_file, picture, seeing_model, settings

pytestmark = pytest.mark.xdist_group("pictures")


@pytest.fixture(scope="module")
def model():
    return seeing_model("qwen35moe")


@pytest.fixture
def alone(model, tmp_path):
    """The GGUF, with no mmproj beside it."""
    (tmp_path / "Q8_0").mkdir()
    return shutil.copy(model.gguf, tmp_path / "Q8_0" / "m.gguf")


def tower_of(path, setting="auto", **options):
    found = open_checkpoint(str(path), mmproj=str(setting), **options)
    return with_tower(found, str(setting), MOST_TOKENS).tower


def mmproj(model):
    return editable(None, model.mmproj)


def difference_from_transformers(found, model, device):
    pixels = [decoding.read(as_file(picture(*part)), settings())[0] for part in QUESTIONS["two"][::2]]
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    rows = TowerRunner(found, device, dtype).run(list(map(torch.from_numpy, pixels)))
    return np.abs(torch.cat(rows).float().numpy() - np.load(model.tower_rows)).max()


@pytest.mark.parametrize("form", ["gguf", "folder"])
def test_the_tower_matches_transformers(model, form, device, monkeypatch):
    monkeypatch.setattr(tower, "ROWS", 200)  # so that parts end inside each picture

    worst = difference_from_transformers(tower_of(getattr(model, form)), model, device)

    print(f"worst difference {worst:.4f}")
    assert worst < (0.15 if device.type == "cuda" else 0.02)


def test_an_mmproj_of_q8_0_and_f16_is_read(model, alone, device):
    edited, kinds = mmproj(model), gguf.GGMLQuantizationType
    for name, (data, kind) in edited.tensors.items():
        if kind == kinds.BF16:
            new = kinds.Q8_0 if "ffn" in name else kinds.F16
            edited.tensors[name] = gguf.quantize(gguf.dequantize(data, kind), new), new
    edited.write(alone.with_name("mmproj-Q8_0.gguf"))

    assert difference_from_transformers(tower_of(alone), model, device) < 0.15


@pytest.mark.gpu
def test_the_real_tower_keeps_to_its_loan_and_leaves_nothing_behind(device):
    """Random weights, in two blocks of the published shape."""
    shape = described.TowerShape(
        depth=2, hidden_size=1152, intermediate_size=4304, num_heads=16, out_hidden_size=2560,
        num_position_embeddings=2304, patch_size=16,
    )  # fmt: skip
    sizes = {name: size for name, _, size in described._tensors(shape)} | {"patch_embed.proj.weight": (1152, 768)}
    weights = {
        name: SimpleNamespace(restore=True, read_float=lambda size=size: torch.randn(size) / size[-1] ** 0.5)
        for name, size in sizes.items()
    }
    real = described.Tower((), shape, weights, (0.5,) * 3, (0.5,) * 3)
    for dtype, side in ((torch.bfloat16, 8), (torch.bfloat16, 64), (torch.float16, 64), (torch.bfloat16, 128)):
        runner, pixels = TowerRunner(real, device, dtype), torch.randint(256, (32 * side, 32 * side, 3)).byte()
        runner.run([pixels[:64, :64].contiguous()])  # cuBLAS takes its workspace
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        (rows,) = runner.run([pixels])
        peak = torch.cuda.max_memory_reserved() - before
        torch.cuda.empty_cache()

        print(f"{side**2} tokens in {dtype} took {peak >> 20} MiB of {shape.loan(side**2) >> 20}")
        assert rows.shape == (side**2, 2560) and rows.isfinite().all()
        assert peak <= shape.loan(side**2) and torch.cuda.memory_reserved() == before


FAULTS = {
    "architecture is 'llama'": lambda m: m.set("general.architecture", "llama"),
    "projector is 'gemma3'": lambda m: m.set("clip.projector_type", "gemma3"),
    "projection_dim is 2560, not 128": lambda m: m.set("clip.vision.projection_dim", 2560),
    "deepstack": lambda m: m.set("clip.vision.is_deepstack_layers", [False, True]),
    "clip.use_gelu": lambda m: m.set("clip.use_gelu", False),
    "clip.vision.block_count": lambda m: m.drop("clip.vision.block_count"),
    "depth is 1000": lambda m: m.set("clip.vision.block_count", 1000),
    "multiple of 8": lambda m: m.set("clip.vision.attention.head_count", 3),
    "spatial_merge_size is 4": lambda m: m.set("clip.vision.spatial_merge_size", 4),
    "clip.vision.image_std": lambda m: m.set("clip.vision.image_std", [0.5, 0.0, 0.5]),
    "lacks the tensor 'v.patch_embd.weight.1'": lambda m: m.drop("v.patch_embd.weight.1"),
    "'v.blk.1.ffn_up.bias' has shape": lambda m: m.add("v.blk.1.ffn_up.bias", 95),
    "no place for: 'v.blk.0.ffn_gate.weight'": lambda m: m.add("v.blk.0.ffn_gate.weight", 96, 64),
}


@pytest.mark.parametrize("named", FAULTS)
def test_a_bad_mmproj_is_refused_by_name_if_asked_for_and_else_passed_over(model, alone, named):
    path = FAULTS[named](mmproj(model)).write(alone.with_name("mmproj-bad.gguf"))

    with pytest.raises(StrataError, match=f"mmproj-bad.gguf.*{named}"):
        tower_of(alone, path)
    assert tower_of(alone) is None


def test_what_else_is_refused(model, alone):
    short = alone.with_name("mmproj-short.gguf")
    short.write_bytes(model.mmproj.read_bytes()[:-100])
    for path, setting, named in (
        (alone, short, "mmproj-short.gguf is truncated.*v.position_embd"),
        (alone, alone.with_name("none.gguf"), "there is no file"),
        (tiny_model("qwen35moe").gguf, model.mmproj, "no token '<.vision_start"),
        (tiny_model("qwen3moe").gguf, model.mmproj, "reads no pictures"),
        (model.folder, model.mmproj, "its own tower"),
    ):
        with pytest.raises(StrataError, match=named):
            tower_of(path, setting)


@pytest.mark.parametrize("fault", ["missing", "quantized", "activation"])
def test_safetensors_with_a_tower_that_cannot_be_read_serve_text(model, tmp_path, fault):
    folder = shutil.copytree(model.folder, tmp_path / "hf")
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    name = "model.visual.merger.linear_fc1.weight"
    if fault == "missing":
        del tensors[name]
    elif fault == "quantized":
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    else:
        config["vision_config"]["hidden_act"] = name = "silu"
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))

    with pytest.raises(StrataError, match=name):
        described.read_safetensors_tower(open_checkpoint(str(folder)).files, 128)
    assert tower_of(folder) is None


def test_of_several_towers_the_one_of_the_models_name_is_found(model, alone, tmp_path):
    def add(path, name):
        return mmproj(model).set("general.name", name, Kind.STRING).write(path)

    other = add(alone.with_name("mmproj-a-BF16.gguf"), "Another Model")
    assert tower_of(alone).paths == (other,)
    add(alone.with_name("mmproj-b-BF16.gguf"), "A Third")
    assert tower_of(alone) is None
    own_name = editable(None, model.gguf).keys["general.name"][0]
    add(tmp_path / "mmproj-F32.gguf", own_name)
    own = add(tmp_path / "mmproj-F16.gguf", own_name.upper())
    assert tower_of(alone).paths == (own,) and tower_of(alone, "off") is None

    assert tower_of(alone.parent.rename(tmp_path / "models") / "m.gguf") is None  # what is above it is not its own


def test_one_tower_that_fits_is_downloaded_with_its_model(model, alone, tmp_path, monkeypatch):
    hub = MockHub(tmp_path / "hub", monkeypatch)
    remote = hub.repository("o/r")
    shutil.copy(model.gguf, remote / "m-BF16.gguf")
    mmproj(model).set("clip.vision.projection_dim", 64).write(remote / "mmproj-BF16.gguf")
    for name in ("mmproj-F16.gguf", "mmproj-F32.gguf"):
        shutil.copy(model.mmproj, remote / name)

    assert tower_of("o/r:BF16", "off") is None and hub.downloaded() == ["o/r/m-BF16.gguf"]
    assert tower_of("o/r:BF16").paths == (hub.cache / "o/r/mmproj-F16.gguf",)
    assert sorted(hub.downloaded()) == ["o/r/m-BF16.gguf", "o/r/mmproj-F16.gguf"]
    assert tower_of(alone, "o/r:F32").paths == (hub.cache / "o/r/mmproj-F32.gguf",)
    with pytest.raises(StrataError, match=r"--strata-mmproj: .*mmproj-BF16.gguf.*projection_dim"):
        tower_of(alone, "o/r:BF16")


def test_the_plan_shows_the_loan_and_gives_the_tower_nothing(model, capsys):
    def plan(*flags):
        main(["plan", str(model.gguf), "--rig", str(RIGS / "equal-pair.toml"), "--strata-gpus", "0", *flags])
        return capsys.readouterr().out

    seeing, blind = (json.loads(plan("--json", "--strata-mmproj", setting)) for setting in ("auto", "off"))
    loan = tower_of(model.gguf).shape.loan(4096)

    assert seeing["pictures"] == {"most_tokens": 4096, "loan_mib": loan >> 20}
    assert seeing | {"pictures": None} == blind
    assert "Pictures: up to 512 tokens" in plan("--strata-picture-tokens", "512")
