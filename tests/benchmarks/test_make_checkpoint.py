import shutil

import torch
from transformers import AutoModelForCausalLM

from benchmarks.pack.make_checkpoint import write_checkpoint


def test_transformers_finds_every_weight_and_walks(tmp_path):
    write_checkpoint(tmp_path / "model", num_layers=1, num_experts=8, vocab=1024)
    model, notes = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    prompt = torch.arange(100, 116)

    assert not any(notes.values())
    assert torch.equal(model(prompt[None]).logits[0].argmax(-1), prompt + 1)
    shutil.rmtree(tmp_path)  # pytest keeps its folders
