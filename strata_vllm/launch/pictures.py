"""Whether a server takes pictures, and what that makes of vLLM's configuration."""

from typing import Any

from vllm.config import MultiModalConfig, VllmConfig
from vllm.logger import init_logger

from strata_vllm.conversations.identity import fingerprint
from strata_vllm.errors import StrataError
from strata_vllm.launch.settings import Settings
from strata_vllm.models.common.checkpoint import Checkpoint
from strata_vllm.models.common.overrides import rope_of
from strata_vllm.pictures import processor, sources
from strata_vllm.spec.launch import Launch
from strata_vllm.spec.pictures import DEFAULT_COUNT, Pictures

logger = init_logger(f"vllm.{__name__}")

# vLLM's flags that leave no way for a picture. Embeddings in a prompt would take its place in the step.
_TEXT_ONLY_FLAGS = ("language_model_only", "skip_tokenizer_init", "tokens_only", "enable_prompt_embeds")


def adopt_vllms_flags(args: Any, settings: Settings) -> Settings:
    """Those that rule pictures out become --strata-mmproj off."""
    given = [f"--{name.replace('_', '-')}" for name in _TEXT_ONLY_FLAGS if getattr(args, name, False)]
    given += ["--limit-mm-per-prompt"] * (_most_count(args) == 0)
    if given and settings.mmproj not in ("auto", "off"):
        raise StrataError(f"--strata-mmproj names a tower, but {given[0]} rules pictures out. Leave one out.")
    return settings.model_copy(update={"mmproj": "off"}) if given else settings


def describe(args: Any, checkpoint: Checkpoint, settings: Settings) -> Pictures | None:
    tower, sight = checkpoint.tower, checkpoint.family.sight
    if not (tower and sight):
        if sight and checkpoint.gguf and settings.mmproj == "auto":
            logger.info("Pictures are refused: there is no mmproj-*.gguf for this model. --strata-mmproj names one.")
        return None
    logger.info("Pictures are read with the tower of %s.", tower.paths[0])
    return Pictures(
        marks=sight.marks, token_pixels=tower.shape.token_pixels, most_tokens=tower.most_tokens,
        most_count=_most_count(args), mean=tower.mean, deviation=tower.deviation,
        rope={key: value for key, value in rope_of(checkpoint.config).items() if key.startswith("mrope_")},
        tower_identity=fingerprint(tower.paths),
    )  # fmt: skip


def admit(config: VllmConfig) -> None:
    """vLLM has configured a model of text. This lets its API server take pictures for it all the same."""
    launch, model = Launch.of(config), config.model_config
    if not (pictures := launch.pictures):
        return
    sources.restrict()
    model.multimodal_config = MultiModalConfig(
        limit_per_prompt={"image": pictures.most_count},
        mm_processor_kwargs={processor.KEY: pictures.model_dump()},
        mm_processor_cache_gb=0,  # the engine's copy of it would take RAM that no plan counts
        mm_device_do_normalize=False,
        interleave_mm_strings=True,
    )
    scheduler = config.scheduler_config  # the worker needs neither of these, but the API server checks them
    scheduler.encoder_cache_size = scheduler.max_num_encoder_input_tokens = pictures.most_tokens
    model.hf_text_config.rope_parameters.update(pictures.rope)  # vLLM drops them for a class of text alone


def _most_count(args: Any) -> int:
    limit = args.limit_mm_per_prompt.get("image")
    count = limit.get("count") if isinstance(limit, dict) else limit
    return DEFAULT_COUNT if count is None else count
