"""What a fork server imports, so that each of its children starts an engine in seconds."""

import gc
import importlib
import os

modules = [
    "vllm.entrypoints.llm",
    "transformers.generation.utils",
    "compressed_tensors",
    "vllm.entrypoints.common.cli_args",
    "strata_vllm.launch.engine_config",
]
os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
if os.environ.get("TRITON_INTERPRET"):  # there is no GPU, which only an engine's own process may touch
    os.environ |= {"STRATA_ON_CPU": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    modules += ["strata_vllm.engine.worker", "vllm.v1.engine.core", "vllm.model_executor.models.deepseek_v2"]

gc.disable()
for module in modules:
    importlib.import_module(module)
gc.freeze()
gc.enable()
