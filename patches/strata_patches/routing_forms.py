"""Make vLLM's routers follow every setting that a model gives them.

Without groups of experts, the CPU's softmax router drops the bias and the scale, and the GPU's drops the scale unless
there is a bias. The grouped routers follow both, and a single group excludes no expert.
"""

from typing import Any

from vllm import platforms
from vllm.model_executor.layers.fused_moe import layer

from strata_patches.replace import replace


def apply() -> None:
    @replace(layer, "create_fused_moe_router", expects=("use_grouped_topk", "e_score_correction_bias"))
    def create_router(stock: Any, **form: Any) -> Any:
        is_plain = not (form["use_grouped_topk"] or form["custom_routing_function"] or form.get("zero_expert_type"))
        is_scaled, is_biased = form["routed_scaling_factor"] != 1, form["e_score_correction_bias"] is not None
        drops_one = is_scaled or is_biased if platforms.current_platform.is_cpu() else is_scaled and not is_biased
        if is_plain and drops_one and form["scoring_func"] in ("softmax", "sigmoid"):
            form |= {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}
        return stock(**form)
