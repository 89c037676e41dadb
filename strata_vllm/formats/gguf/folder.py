"""A folder of config and tokenizer files, so that transformers and vLLM need to know nothing of GGUF."""

import errno
import hashlib
import json
from pathlib import Path
from typing import Any

from strata_placement.atomic import atomically
from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.tokenizer import Vocabulary, build_tokenizer
from strata_vllm.formats.hf_config import Config

FORMAT_VERSION = 1  # raise it whenever the same inputs would give other files

_SAMPLING_FIELDS = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}


def generation_config(metadata: Metadata, config: Config, vocabulary: Vocabulary) -> Config:
    keys = metadata.under("general.sampling")
    sampling: Config = {
        field: keys.number(key, allow_zero=key in ("temp", "min_p"))
        for key, field in _SAMPLING_FIELDS.items()
        if key in keys
    }
    if "top_k" in keys:
        sampling["top_k"] = max(keys.integer("top_k", least=-1), 0)
    reach = keys.integer("penalty_last_n", -1, least=-1)  # -1 is the whole context, as in vLLM
    if reach == 0:
        sampling.pop("repetition_penalty", None)
    if reach > 0 and sampling.get("repetition_penalty", 1) != 1:
        raise keys.unsupported("penalty_last_n", "penalizes repetition over the whole context")
    return {
        "eos_token_id": list(dict.fromkeys([*vocabulary.stop_ids, config["eos_token_id"]])),
        **({"do_sample": True} if sampling else {}),
        **sampling,
    }


def write_folder(state_dir: Path, config: Config, generation: Config, vocabulary: Vocabulary) -> Path:
    described = {name: value for name, value in vars(vocabulary).items() if name != "splitting"}  # its name is there
    inputs = json.dumps([config, generation, described], sort_keys=True)
    folder = state_dir / "models" / f"{FORMAT_VERSION}-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}"
    try:
        if not folder.is_dir():
            _publish(folder, _files(config, generation, vocabulary))
    except OSError as error:
        raise StrataError(
            f"Cannot write the model's config and tokenizer to {folder}: {error.strerror}. "
            "Give a writable folder with --strata-state-dir."
        ) from error
    return folder


def _files(config: Config, generation: Config, vocabulary: Vocabulary) -> dict[str, str]:
    tokenizer_config: dict[str, Any] = {
        "tokenizer_class": "TokenizersBackend",  # the class that takes tokenizer.json as it is
        "model_max_length": config["max_position_embeddings"],
        "clean_up_tokenization_spaces": False,
        **vocabulary.special_tokens(),
    }
    files = {
        "config.json": json.dumps(config, indent=2),
        "generation_config.json": json.dumps(generation, indent=2),
        "tokenizer_config.json": json.dumps(tokenizer_config, indent=2),
        "tokenizer.json": build_tokenizer(vocabulary).to_str(),
    }
    for name, template in vocabulary.chat_templates.items():
        files["chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"] = template
    return files


def _publish(folder: Path, files: dict[str, str]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomically(folder) as scratch:
            for name, text in files.items():
                (scratch / name).parent.mkdir(exist_ok=True)
                (scratch / name).write_text(text, encoding="utf-8")
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # another server was first, with the same files
            raise
