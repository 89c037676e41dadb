"""Which of vLLM's parsers read a model's replies.

The chat template decides, since it is what tells the model how to write: one architecture has several formats.
"""

import re

from strata_vllm.spec.model import Parsers

HERMES = "hermes"

# The first whose marks are all in the template.
_TOOL_MARKS = (
    ("seed_oss", ("<seed:tool_call>",)),
    ("minimax_m2", ("<minimax:tool_call>",)),
    ("qwen3_coder", ("<tool_call>", "<function=")),
    ("glm47", ("<tool_call>", "<arg_key>")),
    ("kimi_k2", ("<|tool_calls_section_begin|>",)),
    ("gemma4", ("<|tool_call>",)),
    ("lfm2", ("<|tool_list_start|>",)),
    ("lfm2", ("<|tool_call_start|>",)),
    ("deepseek_v3", ("<｜tool▁calls▁begin｜>", "```json")),  # noqa: RUF001
    ("deepseek_v31", ("<｜tool▁calls▁begin｜>",)),  # noqa: RUF001
    ("mistral", ("[TOOL_CALLS]",)),
    ("granite", ("<|tool_call|>",)),
    (HERMES, ("<tool_call>",)),
)
# Reasoning parsers that belong with a tool parser, each with the mark of a template that has reasoning.
_OWN_REASONING = {
    "seed_oss": ("seed_oss", "<seed:think>"),
    "minimax_m2": ("minimax_m2", "<think>"),
    "glm47": ("glm47", "<think>"),
    "gemma4": ("gemma4", "<|channel>"),
    "deepseek_v31": ("deepseek_v3", "<think>"),  # it reasons only when asked
}


def tool_parser(template: str, family: Parsers) -> str:
    by_marks = (name for name, marks in _TOOL_MARKS if all(mark in template for mark in (*marks, "tools")))
    return next(by_marks, None) or family.tools or HERMES


def reasoning_parser(template: str, family: Parsers) -> str:
    """Empty for a model that does not reason: a parser would take its whole answer for thoughts."""
    own = [_OWN_REASONING.get(tool_parser(template, family)), family.reasoning]
    for name, mark in filter(None, own):
        if mark in template:
            return name
    return "qwen3" if _opens_reply_with_think(template) else ""


def always_reasons(template: str) -> bool:
    return _opens_reply_with_think(template) and not re.search(r"enable_thinking|\bif (not )?thinking\b", template)


def _opens_reply_with_think(template: str) -> bool:
    """Templates of models that never reason have the tag too, but only to cut it from earlier turns."""
    _, found, opening = template.rpartition("add_generation_prompt")
    return bool(found) and "<think>" in opening
