import copy
import threading
from types import SimpleNamespace
from unittest.mock import Mock

from tokenizers import Tokenizer, models
from transformers import TokenizersBackend
from vllm.renderers import base

from benchmarks.harness.metrics import wait_until
from strata_patches import tokenizer_copies


def test_the_tokenizer_is_copied_for_every_thread_once_the_engine_is_launched(monkeypatch):
    tokenizer = TokenizersBackend(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a")))
    copies, all_copying = [], threading.Barrier(3, timeout=30)

    def copy_slowly(original):
        all_copying.wait()
        copies.append(copy.deepcopy(original))
        return copies[-1]

    monkeypatch.setattr("vllm.tokenizers.hf.copy", SimpleNamespace(copy=copy.copy, deepcopy=copy_slowly))
    resolved = []
    monkeypatch.setattr("vllm.renderers.hf._try_get_processor_chat_template", lambda *args, **_: resolved.extend(args))
    monkeypatch.setattr(tokenizer_copies, "DELAY_SECONDS", 0)
    tokenizer_copies.apply()

    base.maybe_make_thread_pool(tokenizer, 3)
    assert not copies

    config = Mock(renderer_num_workers=2)
    renderer = SimpleNamespace(tokenizer=tokenizer, model_config=config, mm_processor=None)
    base.BaseRenderer.start_mm_warmup_in_background(renderer)
    wait_until(lambda: len(copies) == 3 and resolved)
    assert {each.encode("b")[0] for each in copies} == {1}
    assert resolved == [tokenizer]
