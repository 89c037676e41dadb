"""NVML and the CUDA driver are pretended. The state folder is real."""

import re
from contextlib import nullcontext, suppress
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest

from strata_placement.sizes import GIB, MIB
from strata_vllm.cli.main import main
from strata_vllm.device import cards
from strata_vllm.errors import StrataError
from strata_vllm.launch.needs import check_needs
from strata_vllm.launch.settings import Settings
from tests.support.pretended_cards import CARDS, pretend_cards


@pytest.fixture
def cuda(monkeypatch, tmp_path):
    """A sound machine, with only its second card visible."""
    cuda = pretend_cards(monkeypatch, tmp_path)
    for name, answer in {
        "pynvml.nvmlInit": None,
        "pynvml.nvmlSystemGetDriverVersion": "580.95.05",
        "pynvml.nvmlSystemGetCudaDriverVersion": 13000,
        "pynvml.nvmlDeviceGetCurrPcieLinkWidth": 16,
        "pynvml.nvmlDeviceGetMaxPcieLinkWidth": 16,
        "pynvml.nvmlDeviceGetMaxPcieLinkGeneration": 4,
        "strata_kernels.quants.ggml.has_avx2": True,
        "strata_vllm.device.machine.available_ram": 512 * GIB,
        "strata_vllm.device.machine.is_in_ram": False,
        "platform.release": "6.8.0-generic",
    }.items():
        monkeypatch.setattr(name, giving(answer))
    monkeypatch.setattr("torch.version.cuda", "13.2")
    monkeypatch.setattr("strata_vllm.launch.checks.host.LITTLE_DISK", 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "kernels"))
    return cuda


@pytest.fixture
def doctor(cuda, capsys):
    """Gives the status, and what was printed as one line."""

    def run(*flags):
        status = 1
        with suppress(SystemExit):
            main(["doctor", *flags])
            status = 0
        return status, " ".join(capsys.readouterr().out.split())

    return run


def giving(answer):
    def call(*_):
        if isinstance(answer, Exception):
            raise answer
        return answer

    return call


def test_a_sound_machine_passes_and_is_left_as_it_was(doctor, cuda, tmp_path):
    status, output = doctor()
    topics = ["vLLM", "Driver", "Card", "Link", "Pinning", "Compiler", "Kernels", "CPU", "RAM", "State"]
    assert (status, re.findall(r"\bok (\w+)", output)) == (0, topics)
    assert "GPU 1 (NVIDIA GeForce RTX 4090): PCIe 4 x16, 25.0 GB/s" in output and "at least 1,024 MiB" in output
    assert set(cuda.opened) == {1} and not cuda.pinned and not list(tmp_path.iterdir())


def nvml_error(name):
    return pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{name}"))


@pytest.mark.parametrize(
    ("function", "answer", "expected"),
    [
        ("strata_vllm.launch.version.version", "0.35.1", r"FAIL vLLM .* pip install 'vllm==0.36.\*'"),
        ("pynvml.nvmlInit", nvml_error("LIB_RM_VERSION_MISMATCH"), "FAIL Driver .* Reboot"),
        ("pynvml.nvmlInit", nvml_error("LIBRARY_NOT_FOUND"), "warn Driver none is installed .* --gpus all"),
        ("pynvml.nvmlSystemGetCudaDriverVersion", 12080, r"FAIL Driver .* CUDA 12\.8, but .* driver 580 or newer"),
        ("strata_vllm.device.cards.list_cards", [], "warn Cards none is found Strata will serve on the CPU"),
        ("strata_vllm.device.cards.list_cards", CARDS[:1], "warn Cards CUDA_VISIBLE_DEVICES hides all 1"),
        ("strata_vllm.device.cards.list_cards", nvml_error("GPU_IS_LOST"), "FAIL Cards .* GPU is lost .* `dmesg`"),
        ("strata_vllm.device.cards.list_cards", [replace(CARDS[1], capability=(6, 1))], "FAIL Card .* RTX 20"),
        ("strata_vllm.device.cards.Card.free_bytes", 12 * GIB, "warn Card .* 12.0 GiB of 24.0 GiB free Close"),
        (
            "strata_vllm.launch.probing.cuda.open_driver",
            OSError("no libcuda.so.1"),
            "FAIL CUDA GPU 1 .* no libcuda.so.1",
        ),
        ("strata_vllm.launch.probing.cuda.Cuda.attribute", 0, "FAIL CUDA .* lacks the virtual memory calls"),
        ("pynvml.nvmlDeviceGetCurrPcieLinkWidth", 8, "warn Link .* x8 of x16, .* widest slot"),
        ("pynvml.nvmlDeviceGetCurrPcieLinkWidth", nvml_error("NOT_SUPPORTED"), "ok Link .* width unknown, 25.0 GB/s"),
        ("platform.release", "5.15.167.4-microsoft-standard-WSL2", r"warn Pinning .* \.wslconfig"),
        ("shutil.which", None, "FAIL Compiler .* Install gcc"),
        ("shutil.which", "/bin/false", "FAIL Compiler .* build-essential"),
        ("shutil.disk_usage", SimpleNamespace(free=100 * MIB), "FAIL Kernels .* TRITON_CACHE_DIR"),
        ("sysconfig.get_path", "none", "FAIL Compiler .* python3-dev"),
        ("strata_kernels.quants.ggml.has_avx2", False, "warn CPU .* no AVX2 .* --strata-libggml"),
        ("strata_vllm.device.machine.spare_ram", 12 * GIB, "warn RAM .* may take 12.0 GiB .* SSD"),
        ("strata_vllm.device.machine.available_ram", 2 * GIB, "FAIL RAM .* leaves none for experts"),
        ("strata_vllm.device.machine.is_in_ram", True, "warn State .* a reboot empties it"),
    ],
)
def test_a_fault_is_named_with_its_fix_and_the_other_checks_go_on(doctor, monkeypatch, function, answer, expected):
    monkeypatch.setattr(function, giving(answer))
    status, output = doctor()
    assert re.search(expected, output) and " State " in output
    assert status == expected.startswith("FAIL")


def test_a_turing_card_on_a_riser(doctor, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    status, output = doctor()
    assert status == 0 and re.search(r"warn Card GPU 0 .* helper .* warn Link GPU 0 .* 1\.6 GB/s .* ok Card", output)


def test_with_no_gpu_the_cpu_needs_avx2(doctor, monkeypatch):
    monkeypatch.setattr(cards, "list_cards", list)
    monkeypatch.setattr("strata_kernels.quants.ggml.has_avx2", giving(False))
    status, output = doctor()
    assert status == 1 and "FAIL CPU" in output


def test_the_pinning_limit_is_found_within_the_spare_ram(doctor, cuda, monkeypatch):
    cuda.pinning_limit = 2 * GIB + MIB
    assert "warn Pinning the driver stops at 2,048 MiB" in doctor("--pin", "3 gb")[1]
    monkeypatch.setattr("strata_vllm.device.machine.spare_ram", giving(1500 * MIB))
    assert all("ok Pinning at least 1,500 MiB" in doctor("--pin", size)[1] for size in ("auto", "1T"))
    cuda.pinning_limit = 0
    assert "FAIL Pinning" in doctor()[1] and not cuda.pinned
    with pytest.raises(SystemExit, match="--pin: '3' has no unit"):
        main(["doctor", "--pin", "3"])


def test_the_state_folder(doctor, tmp_path):
    (tmp_path / "plans").mkdir()
    (tmp_path / "plans" / "a.damaged").touch()
    assert re.search(r"warn State .*plans/a\.damaged", doctor("--strata-state-dir", str(tmp_path))[1])
    status, output = doctor("--strata-state-dir", str(tmp_path / "plans" / "a.damaged" / "state"))
    assert status == 1 and re.search("FAIL State .* Not a directory .* --strata-state-dir", output)


@pytest.mark.parametrize(
    ("function", "answer", "expected"),
    [
        ("pynvml.nvmlSystemGetCudaDriverVersion", 12080, "driver 580 or newer"),
        ("shutil.which", None, "Install gcc"),
        ("sysconfig.get_path", "none", "python3-dev"),
        ("shutil.disk_usage", SimpleNamespace(free=MIB), "TRITON_CACHE_DIR.*--strata-state-dir"),
    ],
)
def test_a_server_makes_the_fatal_checks_without_starting_cuda(cuda, monkeypatch, function, answer, expected):
    check_needs(Settings.parse({}))
    monkeypatch.setattr(function, giving(answer))
    with pytest.raises(StrataError, match=expected):
        check_needs(Settings.parse({}))
    assert not cuda.calls


def test_a_full_disk_does_not_stop_a_server_that_has_started_before(cuda, monkeypatch, tmp_path):
    for folder in ("kernels/hash", "strata/profiles"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setattr("shutil.disk_usage", giving(SimpleNamespace(free=0)))
    check_needs(Settings.parse({}))
    (tmp_path / "kernels/hash").rmdir()
    with pytest.raises(StrataError, match="Kernels"):
        check_needs(Settings.parse({}))


@pytest.mark.parametrize(
    ("error", "is_hidden", "is_refused"),
    [
        ("LIB_RM_VERSION_MISMATCH", False, True),
        ("LIB_RM_VERSION_MISMATCH", True, False),
        ("DRIVER_NOT_LOADED", False, False),
    ],
)
def test_a_sick_driver_is_not_taken_for_a_machine_with_no_card(cuda, monkeypatch, error, is_hidden, is_refused):
    monkeypatch.setattr(cards, "list_cards", list)
    monkeypatch.setattr(cards, "WERE_ALL_HIDDEN", is_hidden)
    monkeypatch.setattr(pynvml, "nvmlInit", giving(nvml_error(error)))
    with pytest.raises(StrataError, match="Reboot") if is_refused else nullcontext():
        check_needs(Settings.parse({}))
