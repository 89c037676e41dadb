"""Stands in for the model's own processor. It gives each picture its tokens, its hash and its scaled pixels."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import BatchFeature
from vllm.config import ModelConfig
from vllm.inputs import MultiModalInput, mm_input
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange
from vllm.multimodal.parse import ImageProcessorItems, MultiModalDataParser
from vllm.multimodal.processing import BaseMultiModalProcessor, BaseProcessingInfo, ProcessorInputs

from strata_patches import own_processor
from strata_patches.prompt_length import too_long
from strata_vllm.pictures import decoding
from strata_vllm.pictures.decoding import Source, refusal
from strata_vllm.spec.pictures import Pictures

KEY = "strata"  # in vLLM's mm_processor_kwargs
MOST_REQUEST_PIXELS = 1 << 30  # it bounds the time that decoding takes
NO_TOWER = (
    "This server reads only text. For pictures, serve a model that has a vision tower, with its mmproj-*.gguf beside "
    "it or named by --strata-mmproj, and without --language-model-only."
)


def register() -> None:
    own_processor.apply(_stand_in_for, _check_modality)


def settings_of(model: ModelConfig) -> Pictures | None:
    given = ((model.multimodal_config and model.multimodal_config.mm_processor_kwargs) or {}).get(KEY)
    return Pictures.model_validate(given) if given else None


def _check_modality(model: ModelConfig, modality: str) -> None:
    if model.quantization != "strata" or modality == "prompt_embeds":
        return
    if modality != "image":
        raise refusal(f"Strata takes no {modality} input. Send text, or still pictures to a model that reads them.")
    if not settings_of(model):
        raise refusal(NO_TOWER)


class _Parser(MultiModalDataParser):
    def _parse_image_data(self, data: Any) -> ImageProcessorItems:
        items = data if isinstance(data, list | tuple) else [data]
        if not all(isinstance(item, bytes | Image.Image) for item in items):
            raise refusal("A picture has no data. Send its file, or in Python a PIL image, with each request.")
        return ImageProcessorItems(items)


class _Info(BaseProcessingInfo):
    @cached_property
    def pictures(self) -> Pictures:
        pictures = settings_of(self.ctx.model_config)
        assert pictures is not None
        return pictures

    @cached_property
    def allowed_mm_limits(self) -> Mapping[str, int]:
        """vLLM's would be 0 in a process that has a worker too."""
        return {"image": self.pictures.most_count}

    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {"image": None}

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Mapping[str, int]) -> Mapping[str, int]:
        return {"image": self.pictures.most_tokens}

    def get_data_parser(self) -> MultiModalDataParser:
        return _Parser()


class PictureProcessor(BaseMultiModalProcessor[_Info]):
    def apply(self, inputs: ProcessorInputs, timing_ctx: Any) -> MultiModalInput:
        """A picture is known by its pixels, whatever uuid a client gives it."""
        if inputs.hf_processor_mm_kwargs:
            raise refusal("Strata takes no mm_processor_kwargs. Scale the picture, or set --strata-picture-tokens.")
        items = inputs.mm_data_items.get("image")
        sources: list[Source] = list(items.data) if items else []
        tokens, ranges = self._expand(inputs.prompt, self._count_tokens(sources))
        decoded = [decoding.read(source, self.info.pictures) for source in sources]
        pixels, unit = [torch.from_numpy(each) for each, _ in decoded], self.info.pictures.token_pixels
        fields = BatchFeature({"pixels": pixels, "grid": [torch.tensor(each.shape[:2]) // unit for each in pixels]})
        return mm_input(
            prompt_token_ids=tokens,
            mm_kwargs=MultiModalKwargsItems.from_hf_inputs(fields, self._get_mm_fields_config(fields, {})),
            mm_hashes={"image": [digest for _, digest in decoded]},
            mm_placeholders={"image": ranges},
        )

    def get_dummy_mm_inputs(self, *args: Any, **kwargs: Any) -> None:
        """vLLM's warm-up asks for them. There is nothing to warm."""

    def _count_tokens(self, sources: list[Source]) -> list[int]:
        sizes = list(map(decoding.measure, sources))
        if sum(width * height for width, height in sizes) > MOST_REQUEST_PIXELS:
            raise refusal(f"The pictures have more than {MOST_REQUEST_PIXELS:,} pixels in all. Scale them down.")
        return [rows * columns for rows, columns in (decoding.grid_of(size, self.info.pictures) for size in sizes)]

    def _expand(self, prompt: list[int], counts: list[int]) -> tuple[list[int], list[PlaceholderRange]]:
        """The chat template has put one token for each picture, between two marks."""
        marks, given = self.info.pictures.marks, np.asarray(prompt)
        before, inside, after = self.info.get_tokenizer().convert_tokens_to_ids(list(marks))
        places = 1 + np.flatnonzero((given[:-2] == before) & (given[1:-1] == inside) & (given[2:] == after))
        if len(places) != len(counts):
            raise refusal(
                f"The request has {len(counts)} pictures, but its prompt has {len(places)} places for one. The chat "
                f"template must write {''.join(marks)} for each, and no text may spell that out."
            )
        length, context = len(prompt) + sum(counts) - len(counts), self.info.ctx.model_config.max_model_len
        if length >= context:
            raise too_long(context, length, "input tokens")
        repeats = np.ones(len(prompt), dtype=np.int64)
        repeats[places] = counts
        starts = (repeats.cumsum() - repeats)[places].tolist()
        ranges = [PlaceholderRange(offset=start, length=count) for start, count in zip(starts, counts, strict=True)]
        return given.repeat(repeats).tolist(), ranges

    def _get_mm_fields_config(self, *args: Any) -> Mapping[str, MultiModalFieldConfig]:
        """Of a picture that is cached, a worker gets only what is kept on the CPU."""
        batched = MultiModalFieldConfig.batched
        return {"pixels": batched("image"), "grid": batched("image", keep_on_cpu=True)}

    def _get_prompt_updates(self, *args: Any) -> Any:
        raise TypeError("`apply` places the pictures itself.")


def _stand_in_for(model: ModelConfig) -> type | None:
    """For the model's class, which the API server then need not import."""
    if not (pictures := settings_of(model)):
        return None
    placeholder = "".join(pictures.marks)

    @MULTIMODAL_REGISTRY.register_processor(PictureProcessor, info=_Info, dummy_inputs=lambda info: None)
    class Seeing:
        @staticmethod
        def get_placeholder_str(modality: str, index: int) -> str:
            return placeholder

    return Seeing
