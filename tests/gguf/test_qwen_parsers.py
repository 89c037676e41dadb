"""The parsers that docs/clients.md names, on Qwen's vocabulary as a GGUF file holds it."""

import json

from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from strata_vllm.formats.gguf.header import read_header
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.tokenizer import build_tokenizer, read_vocabulary
from strata_vllm.models.common.family import splittings
from tests.support import llama_cpp

TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"


def test_reasoning_and_a_tool_call_survive_the_tokenizer():
    path = llama_cpp.source() / "models" / "ggml-vocab-qwen35.gguf"
    keys = read_header(path).metadata
    # This file lacks the tags. They take the place of its last padding, which has their type: user-defined.
    keys["tokenizer.ggml.tokens"] = [*keys["tokenizer.ggml.tokens"][: -len(TAGS)], *TAGS]
    vocabulary = read_vocabulary(Metadata(path, keys), splittings())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=build_tokenizer(vocabulary))
    request = ChatCompletionRequest(messages=[], tools=[{"type": "function", "function": {"name": "weather"}}])
    assert all(len(tokenizer.encode(tag)) == 1 for tag in TAGS)

    text = tokenizer.decode(tokenizer.encode(f"<think>Ask.</think>{CALL}<|im_end|>"), skip_special_tokens=True)
    reasoning, rest = ReasoningParserManager.get_reasoning_parser("qwen3")(tokenizer).extract_reasoning(text, request)
    (call,) = ToolParserManager.get_tool_parser("qwen3_coder")(tokenizer).extract_tool_calls(rest, request).tool_calls

    assert (reasoning, call.function.name, json.loads(call.function.arguments)) == ("Ask.", "weather", {"city": "Oslo"})
