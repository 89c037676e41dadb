"""Loads safetensors into vLLM's real model classes once for each dense tensor, without that tensor.

`python -m tests.support.without_each_tensor OUTPUT FOLDER...` writes each refusal, or null, by folder and tensor.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from strata_vllm.errors import StrataError
from strata_vllm.launch.platform import use_cpu


def try_each(folder, results):
    load, refusals = SafetensorsLoader.load_weights, {}

    def load_without_each(loader, model, config):
        whole, is_draft = list(loader.get_all_weights(config, model)), "MTP" in type(model).__name__
        for name, _ in whole:
            if name.startswith("mtp.") == is_draft and ".experts." not in name:
                loader.get_all_weights = lambda *_, name=name: (each for each in whole if each[0] != name)
                try:
                    refusals[name] = load(loader, model, config)
                except StrataError as error:
                    refusals[name] = str(error)
        loader.get_all_weights = lambda *_: iter(whole)
        load(loader, model, config)
        if is_draft or not loader._weights.checkpoint.draft:
            results.put(refusals)
            os._exit(0)

    SafetensorsLoader.load_weights = load_without_each
    LLM(folder, max_model_len=256, additional_config={"strata": {"state_dir": state}})


if __name__ == "__main__":
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", CUDA_VISIBLE_DEVICES="")
    use_cpu()  # before vLLM's layers are imported
    from vllm import LLM

    from strata_vllm.layers.safetensors_loader import SafetensorsLoader

    context, found = multiprocessing.get_context("fork"), {}
    with tempfile.TemporaryDirectory() as state:
        for folder in sys.argv[2:]:
            results = context.SimpleQueue()
            child = context.Process(target=try_each, args=(folder, results))
            child.start()
            child.join()
            found[folder] = results.get() if child.exitcode == 0 else sys.exit(child.exitcode)
    Path(sys.argv[1]).write_text(json.dumps(found))
