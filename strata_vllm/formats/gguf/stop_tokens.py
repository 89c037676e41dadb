"""The tokens that end a reply. Files name one or two, and llama.cpp knows the rest by their text."""

from strata_vllm.formats.gguf.metadata import Metadata

_ENDS = (
    "<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>",
    "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>", "</s>", "<EOT>", "_<EOT>", "[EOT]",
    "[EOS]", "<eos>", "<turn|>", "<|tool_response>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "[e~[",
    "<|ifm|im_end|>",
)  # fmt: skip
# Fill-in-the-middle's markers end a reply too. Each is known by its text only if the file gives no id for it.
_MARKERS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}


def read_stop_ids(keys: Metadata, tokens: list[str], own_texts: tuple[str, ...] = ()) -> list[int]:
    """`keys` are those under tokenizer.ggml. The end of a sequence comes first."""
    roles = [role for role in ("eos", "eot", "eom", *_MARKERS) if f"{role}_token_id" in keys]
    named = [keys.integer(f"{role}_token_id", least=0, most=len(tokens) - 1) for role in roles]
    texts = {*_ENDS, *own_texts, *(text for role, texts in _MARKERS.items() if role not in roles for text in texts)}
    ids = dict.fromkeys([*named, *(index for index, token in enumerate(tokens) if token in texts)])
    ordinary = _ordinary_here({tokens[index] for index in ids})
    return [index for index in ids if tokens[index] not in ordinary]


def _ordinary_here(ends: set[str]) -> set[str]:
    """In some vocabularies, <|end|> only closes one message of a reply, and </s> is a tag of HTML."""
    has_messages = bool(ends & {"<|call|>", "<|calls|>"} and ends & {"<|return|>", "<|flush|>"})
    has_tags = bool(ends & {"<|tool_response>", "<|plamo:eos|>"})
    return {*["<|end|>"] * has_messages, *["</s>"] * has_tags}
