"""The byte-level BPE tokenizer that GGUF metadata describes."""

from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.stop_tokens import read_stop_ids
from strata_vllm.formats.quoting import quote

_CONTROL, _USER_DEFINED, _UNUSED = 3, 4, 5
_ROLES = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}  # transformers' name: GGUF's
DIGITS_THEN_CJK = (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+")


@dataclass(frozen=True)
class Splitting:
    """How text is cut before it is merged. A GGUF only names that, in tokenizer.ggml.pre."""

    pattern: str | None = None  # isolates its matches, in place of GPT-2's
    keeps_gpt2_pattern: bool = False  # which then follows
    is_nfc: bool = False
    prefers_whole_words: bool = False  # a piece that is a token is not merged up to
    first_patterns: tuple[str, ...] = ()  # whose matches are isolated before, in this order
    stop_texts: tuple[str, ...] = ()  # of tokens that end a reply in this vocabulary alone


def word_pattern(letters: str = r"\p{L}", digits: str = r"\p{N}") -> str:
    """Contractions, words, digits, punctuation, line ends, spaces."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


@dataclass(frozen=True)
class Vocabulary:
    """Checked tokenizer metadata. Building the tokenizer takes seconds, so that waits until it is needed."""

    pre_tokenizer: str
    splitting: Splitting
    tokens: list[str]
    token_types: list[int]
    merges: list[str]
    role_ids: dict[str, int]  # of bos, eos, pad and unk, where given
    stop_ids: list[int]
    adds_bos: bool
    adds_eos: bool
    chat_templates: dict[str, str]  # by name; the usual one is "default"

    def special_tokens(self) -> dict[str, str]:
        return {f"{role}_token": self.tokens[index] for role, index in self.role_ids.items()}


def read_vocabulary(metadata: Metadata, splittings: dict[str, Splitting]) -> Vocabulary:
    keys = metadata.under("tokenizer.ggml")
    for key, known in (("model", ["gpt2"]), ("pre", list(splittings))):
        if keys.text(key) not in known:
            raise StrataError(
                f"{metadata.path} has the unsupported tokenizer.ggml.{key} {quote(keys.text(key))}; "
                f"Strata knows {', '.join(known)}. Use the model's BF16 safetensors."
            )
    tokens = keys.array("tokens", str)

    def token_id(role: str) -> int:
        return keys.integer(f"{role}_token_id", least=0, most=len(tokens) - 1)

    adds_bos = keys.flag("add_bos_token", False)
    required = ("eos", "bos") if adds_bos else ("eos",)
    return Vocabulary(
        pre_tokenizer=keys.text("pre"),
        splitting=splittings[keys.text("pre")],
        tokens=tokens,
        token_types=keys.array("token_type", int, len(tokens)),
        merges=keys.array("merges", str),
        role_ids={role: token_id(key) for role, key in _ROLES.items() if role in required or f"{key}_token_id" in keys},
        stop_ids=read_stop_ids(keys, tokens, splittings[keys.text("pre")].stop_texts),
        adds_bos=adds_bos,
        adds_eos=keys.flag("add_eos_token", False),
        chat_templates=_chat_templates(metadata.under("tokenizer")),
    )


def _chat_templates(keys: Metadata) -> dict[str, str]:
    names = keys.array("chat_templates", str) if "chat_templates" in keys else []
    if not all(name.isascii() and name.replace("_", "").isalnum() and len(name) <= 64 for name in names):
        raise keys.invalid("chat_templates", "short names of letters, digits and underscores")  # they name files
    templates = {name: keys.text(f"chat_template.{name}") for name in sorted(names)}
    return templates | ({"default": keys.text("chat_template")} if "chat_template" in keys else {})


def build_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    tokens, types = vocabulary.tokens, vocabulary.token_types
    # The converter pads the list up to the embedding's rows, with tokens that the original lacks.
    last = max(*vocabulary.role_ids.values(), *(index for index, kind in enumerate(types) if kind != _UNUSED), 0)
    ids = {token: index for index, token in enumerate(tokens[: last + 1])}
    splitting, merges = vocabulary.splitting, [_merge(text, ids) for text in vocabulary.merges]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.prefers_whole_words))

    patterns = filter(None, (*splitting.first_patterns, splitting.pattern))
    steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    uses_gpt2_pattern = splitting.keeps_gpt2_pattern or not splitting.pattern
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=uses_gpt2_pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if splitting.is_nfc:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = _post_processor(vocabulary)
    # User-defined tokens, such as <think>, must survive skip_special_tokens for vLLM's parsers to see them.
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind == _CONTROL, normalized=False)
            for token, kind in zip(tokens, types, strict=True)
            if kind in (_CONTROL, _USER_DEFINED)
        ]
    )
    return tokenizer


def _merge(text: str, ids: dict[str, int]) -> tuple[str, str]:
    left, _, right = text.partition(" ")
    if left not in ids or right not in ids or left + right not in ids:
        raise StrataError(
            f"The GGUF file's tokenizer is damaged: its merge {quote(text)} does not join two tokens into a third. "
            f"{DOWNLOAD_AGAIN}"
        )
    return left, right


def _post_processor(vocabulary: Vocabulary) -> Any:
    before, after = ["bos"] * vocabulary.adds_bos, ["eos"] * vocabulary.adds_eos
    if not before + after:
        return processors.ByteLevel(trim_offsets=False)
    ids = {role: vocabulary.role_ids[role] for role in before + after}
    return processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[{"id": role, "ids": [i], "tokens": [vocabulary.tokens[i]]} for role, i in ids.items()],
    )
