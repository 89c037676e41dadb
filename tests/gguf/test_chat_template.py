"""A file's chat template is code that its maker wrote. These run it as vLLM's chat endpoint does."""

import logging
from unittest.mock import Mock

import pytest
from transformers import AutoTokenizer
from vllm.exceptions import VLLMValidationError
from vllm.renderers import base, hf

from strata_vllm.api.template_log import escape_template_errors
from strata_vllm.models.common.gguf_model import open_gguf
from tests.gguf.editing import editable


@pytest.fixture
def render(tmp_path):
    def run(template):
        path = editable("qwen3moe").set("tokenizer.chat_template", template).write(tmp_path / "m.gguf")
        tokenizer = AutoTokenizer.from_pretrained(open_gguf(path).write_model_folder(tmp_path))
        config = Mock(trust_remote_code=False, tokenizer_revision=None, revision=None, code_revision=None)
        return hf.safe_apply_chat_template(config, tokenizer, [{"role": "user", "content": "hi"}], tokenize=False)

    return run


@pytest.mark.parametrize("template", ["{{ messages.__class__.__name__ }}", "{{ messages.append(1) }}"])
def test_it_runs_in_the_sandbox(render, template):
    with pytest.raises(VLLMValidationError, match="unsafe"):
        render(template)


def test_its_errors_are_logged_as_one_line_of_text(render, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    escape_template_errors()
    with pytest.raises(VLLMValidationError) as caught:
        render(r"{{ raise_exception('\x1b[2J\nINFO %s' + 'a' * 5000) }}")
    base.logger.warning("Chat template warmup failed", exc_info=caught.value)

    lines = caplog.text.splitlines()
    assert len(lines) == 2 and all(r"\x1b[2J\nINFO %saaa" in line and len(line) < 600 for line in lines)
