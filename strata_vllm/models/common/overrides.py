"""--hf-overrides, merged into a model's config. vLLM alone would replace the rope's parameters whole."""

import copy
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from strata_vllm.errors import StrataError
from strata_vllm.formats.hf_config import EXPERT_COUNTS, Config
from strata_vllm.formats.quoting import quote

NESTED, ROPE, CONTEXT = "text_config", "rope_parameters", "max_position_embeddings"
_OLD_ROPE = "rope_scaling"
_ROPE_BESIDE = ("rope_theta", "partial_rotary_factor")  # older configs keep them outside the rope's parameters
_ROPE_NUMBERS = (*_ROPE_BESIDE, "factor", "original_max_position_embeddings")
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope", "deepseek_yarn")
_LONGEST_CONTEXT = 1 << 26
_EXAMPLE = """'{"rope_parameters": {"rope_type": "yarn", "factor": 4}}'"""
_SIZES = (
    "hidden_size", "vocab_size", "num_hidden_layers", "layer_types", "num_attention_heads", "num_key_value_heads",
    "head_dim", "moe_intermediate_size", *EXPERT_COUNTS,
)  # fmt: skip
_SCALES = ("rms_norm_eps", "attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
_COUNT = Annotated[int, Field(gt=0, le=_LONGEST_CONTEXT)], "a positive whole number of a usual size"
_NUMBER = Annotated[float, Field(gt=0, le=1e12)], "a positive number of a usual size"
_KINDS: dict[str, tuple[Any, str]] = {  # of the fields that Strata follows; any other is for vLLM alone
    **dict.fromkeys((CONTEXT, "num_experts_per_tok", "indexer_budget"), _COUNT),
    **dict.fromkeys(_SCALES, _NUMBER),
    **dict.fromkeys(("norm_topk_prob", "tie_word_embeddings"), (bool, "true or false")),
    **dict.fromkeys(("dtype", "mamba_ssm_dtype"), (str, "a string")),
}
_FREE_IN_GGUF = {ROPE, *_KINDS, "bos_token_id", "eos_token_id"} - {"tie_word_embeddings"}  # its tensors say the rest


@dataclass(frozen=True)
class Overrides:
    """Calling it changes transformers' config. As a function, it reaches the draft's config too."""

    text: Config  # changes to the text model's config; a dictionary among them is merged into the one that is there
    outer: Config  # to the config of a multimodal model around it

    @property
    def followed(self) -> Config:
        """The changes that have been checked, and that the planner may rely on."""
        return {key: value for key, value in self.text.items() if key in (ROPE, *_KINDS)}

    def __call__(self, config: Any) -> Any:
        is_draft = str(config.model_type).endswith("mtp")  # vLLM has given it a class of its own
        for target, changes in ((config, self.outer), (config.get_text_config(), self.text)):
            for key, value in changes.items():
                if not (is_draft and key in ("architectures", "model_type")):
                    _set(target, key, value)
            for key in _ROPE_BESIDE:
                if key in changes.get(ROPE, ()) and getattr(target, key, None) is not None:
                    setattr(target, key, changes[ROPE][key])
        return config


def read_overrides(given: Any, config: Config, outer: Config | None, is_gguf: bool) -> Overrides:
    """`config` is the text model's, and `outer` the one that holds it as text_config, if any."""
    if not isinstance(given, dict) or not isinstance(given.get(NESTED, {}), dict):
        raise StrataError(f"--hf-overrides is {quote(given)}, but must be a JSON object, such as {_EXAMPLE}.")
    flat = _with_one_rope({key: value for key, value in given.items() if key != NESTED})
    for_outer = {key: value for key, value in flat.items() if outer and key in outer and key != ROPE}
    for_text = {key: value for key, value in flat.items() if key not in for_outer or key in config}
    text = _joined(for_text, _with_one_rope(given.get(NESTED, {})))
    if ROPE in text:
        text[ROPE] |= _yarn_default(config, text)
    _check(text, config, is_gguf)
    return Overrides(text | _yarn_context(config, text), for_outer)


def merged(config: Config, changes: Config) -> Config:
    whole = _deep_merge(config, changes)
    return whole | ({ROPE: _deep_merge(rope_of(config), changes[ROPE])} if ROPE in changes else {})


def canonical(given: Config, overrides: Overrides, config: Config, is_nested: bool) -> Config:
    """Overrides that would have this effect in plain vLLM: `given` itself, if it does. The context is left out."""
    names = [key for key in overrides.text if key != CONTEXT or key in given or key in given.get(NESTED, ())]
    whole = merged(config, overrides.text)
    if is_nested:
        plain = merged(config, given.get(NESTED, {}))
    else:
        plain = config | {ROPE if key == _OLD_ROPE else key: value for key, value in given.items()}
    if all(plain.get(key) == whole[key] for key in names):
        return given
    changed = {key: whole[key] for key in names}
    return overrides.outer | {NESTED: changed} if is_nested else changed


def _with_one_rope(changes: Config) -> Config:
    """Model cards spell the rope's parameters in several ways."""
    rest = dict(changes)
    rope = {key: rest.pop(key) for key in ("rope_type", *_ROPE_NUMBERS) if key in rest}
    for key in (_OLD_ROPE, ROPE):
        if key in rest:
            part = rest.pop(key)
            if not isinstance(part, dict | None):
                raise StrataError(f"--hf-overrides: {key} is {quote(part)}, but must be an object, as in {_EXAMPLE}.")
            rope = _joined(rope, {"rope_type": "default"} if part is None else _with_rope_type(part))
    return rest | ({ROPE: rope} if rope else {})


def _with_rope_type(rope: Config) -> Config:
    rest = {key: value for key, value in rope.items() if key != "type"}
    return _joined(rest, {"rope_type": rope["type"]}) if "type" in rope else rest


def _joined(first: Config, second: Config) -> Config:
    whole = dict(first)
    for key, value in second.items():
        if isinstance(value, dict) and isinstance(first.get(key), dict):
            value = _joined(first[key], value)
        elif key in first and first[key] != value:
            raise StrataError(f"--hf-overrides gives {quote(key)} as both {quote(first[key])} and {quote(value)}.")
        whole[key] = value
    return whole


def rope_of(config: Config) -> Config:
    beside = {key: config[key] for key in _ROPE_BESIDE if config.get(key) is not None}
    rope = config.get(ROPE) or config.get(_OLD_ROPE)
    return {"rope_type": "default"} | beside | _with_rope_type(rope if isinstance(rope, dict) else {})


def _yarn_default(config: Config, changes: Config) -> Config:
    rope = merged(config, changes)[ROPE]
    is_open = rope["rope_type"] == "yarn" and "original_max_position_embeddings" not in rope and CONTEXT in config
    return {"original_max_position_embeddings": config[CONTEXT]} if is_open else {}


def _yarn_context(config: Config, changes: Config) -> Config:
    """vLLM takes the config's context for one that YaRN has already stretched. Its table of positions ends there."""
    whole = merged(config, changes)
    rope = rope_of(whole)
    if not changes.keys() & {ROPE, CONTEXT} or rope["rope_type"] != "yarn":
        return {}
    factor, original = (_checked(rope, key) for key in ("factor", "original_max_position_embeddings"))
    reach = int(min(factor * original, _LONGEST_CONTEXT + 1))
    if reach > _LONGEST_CONTEXT:
        raise StrataError(f"--hf-overrides: YaRN may reach {_LONGEST_CONTEXT:,} tokens at most. Lower its factor.")
    if changes.get(CONTEXT, reach) > reach:
        raise StrataError(
            f"--hf-overrides: {CONTEXT} is {changes[CONTEXT]:,}, but YaRN reaches {reach:,} tokens. Raise its factor."
        )
    return {CONTEXT: changes.get(CONTEXT, reach)}


def _check(changes: Config, config: Config, is_gguf: bool) -> None:
    for key, value in changes.items():
        old = config.get(key)
        if is_gguf and key in config and key not in _FREE_IN_GGUF and value != old:
            raise StrataError(f"--hf-overrides cannot change {key}: the GGUF's tensors make it {quote(old)}.")
        if key in _SIZES and value != old:
            raise StrataError(f"--hf-overrides cannot change {key}: the model's tensors settle it.")
        if key in _KINDS:
            _checked(changes, key, _KINDS[key])
    if ROPE in changes:
        _check_rope(merged(config, changes)[ROPE], changes[ROPE], rope_of(config))


def _check_rope(rope: Config, changes: Config, own: Config) -> None:
    kind = rope["rope_type"]
    kinds = ("default", "yarn") if "mrope_section" in rope else _ROPE_TYPES  # the others ignore the sections
    if kind not in (*kinds, own["rope_type"]):
        raise StrataError(f"--hf-overrides: rope_type is {quote(kind)}. This model takes {', '.join(kinds)}.")
    for key in _ROPE_NUMBERS:
        if key in changes:
            _checked(rope, key, _COUNT if key.endswith("embeddings") else _NUMBER)
    if kind == "default" and changes.get("factor", 1) != 1 and "rope_type" not in changes:
        raise StrataError(f"--hf-overrides gives a factor and no rope_type. Add one, as in {_EXAMPLE}.")
    if kind in ("linear", "yarn") and _checked(rope, "factor") < 1:
        raise StrataError(f"--hf-overrides: factor is {rope['factor']}, but must be 1 or more.")


def _checked(values: Config, key: str, kind: tuple[Any, str] = _NUMBER) -> Any:
    try:
        return TypeAdapter(kind[0]).validate_python(values.get(key), strict=True)
    except ValidationError as error:
        found = f"is {quote(values[key])}" if key in values else "is missing"
        raise StrataError(f"--hf-overrides: {key} {found}, but must be {kind[1]}.") from error


def _deep_merge(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _deep_merge(old.get(key), value) for key, value in new.items()}
    return copy.deepcopy(new)


def _set(config: Any, key: str, value: Any) -> None:
    old = getattr(config, key, None)
    if isinstance(value, dict) and hasattr(old, "get_text_config"):  # a config of its own, such as the vision tower's
        for inner_key, inner in value.items():
            _set(old, inner_key, inner)
    else:
        setattr(config, key, _deep_merge(old, value))
