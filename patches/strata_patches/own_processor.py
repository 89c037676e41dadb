"""Take media through another processor than that of the model's class, which may have none."""

from collections.abc import Callable
from typing import Any

from vllm.multimodal.registry import MultiModalRegistry
from vllm.renderers.chat_utils.item_tracker import BaseMultiModalItemTracker

from strata_patches.replace import replace


def apply(stand_in_for: Callable[[Any], type | None], check_modality: Callable[[Any, str], None]) -> None:
    """Both are given the model's config. The class has a registered processor, and `get_placeholder_str`."""

    @replace(MultiModalRegistry, "_get_model_cls", expects=("model_config",))
    def get_model_cls(stock: Any, self: MultiModalRegistry, model_config: Any) -> Any:
        return stand_in_for(model_config) or stock(self, model_config)

    @replace(BaseMultiModalItemTracker, "_validate_add", expects=("modality",))
    def validate_add(stock: Any, self: BaseMultiModalItemTracker, modality: str) -> Any:
        check_modality(self.model_config, modality)
        if stand_in := stand_in_for(self.model_config):
            self.model_cls = stand_in
        return stock(self, modality)
