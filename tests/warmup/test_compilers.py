import json
import os
import subprocess
import sys

import pytest

from benchmarks.harness.server import ROOT
from strata_vllm.engine.warmup.compilers import Batch

REHEARSE = """
import json, os, sys, torch, triton
from triton.compiler import ASTSource, CompiledKernel
from strata_kernels.matmul import dense
from strata_kernels.quants import types as quant_types
from strata_patches import kernel_keys
from strata_vllm.engine.warmup.compilers import Compilers
from tests.support.cross_compile import AbsentCard

triton.runtime.driver.set_active(AbsentCard(86))
CompiledKernel._init_handles = lambda self: None
kernel_keys.apply()
compiled_here, make_ir = [], ASTSource.make_ir
ASTSource.make_ir = lambda self, *args: compiled_here.append(self.name) or make_ir(self, *args)

compilers, x = Compilers(), torch.ones(2, 64, dtype=torch.bfloat16)
with compilers.rehearsing():
    for _ in range(2):
        untouched = dense.reorder_columns(x, torch.arange(64))
    dense.expand_rows(dense.PackedMatrix(0, quant_types.BY_NAME["Q8_0"], 2, 64), x)
num_missing = len(compilers._missing)
compilers.finish()
loaded = [len(kernel.device_caches[0][0]) for kernel in (dense._reorder, dense._expand_rows)]
print(json.dumps([num_missing, compiled_here, loaded, untouched.abs().sum().item()]))
"""


def test_a_rehearsal_compiles_in_forks_what_is_not_on_disk(tmp_path):
    env = {**os.environ, "TRITON_CACHE_DIR": str(tmp_path)}
    env.pop("TRITON_INTERPRET", None)

    def rehearse():
        done = subprocess.run([sys.executable, "-c", REHEARSE], cwd=ROOT, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    assert rehearse() == [2, [], [1, 1], 0]
    assert rehearse() == [0, [], [1, 1], 0]


def test_each_job_runs_once_in_a_fork_whatever_the_others_do(tmp_path):
    def job(number):
        with (tmp_path / str(number)).open("a") as file:
            file.write(f"{os.getpid()}\n")
        if number == 3:
            raise RuntimeError
        if number == 5:
            os._exit(1)

    batch = Batch([lambda number=number: job(number) for number in range(12)], num_forks=3)

    assert len(list(batch.wait())) == 11
    pids = [int((tmp_path / str(number)).read_text()) for number in range(12)]
    assert os.getpid() not in pids
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_fork_that_hangs_is_given_up_on(monkeypatch):
    monkeypatch.setattr("strata_vllm.engine.warmup.compilers.PATIENCE_SECONDS", 0.05)
    assert list(Batch([lambda: os.read(os.pipe()[0], 1)], num_forks=1).wait()) == []
