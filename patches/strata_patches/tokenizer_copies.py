"""Copy the tokenizer for the renderer's threads while the engine starts, and not before it.

A copy of a large vocabulary takes seconds. vLLM makes them before it launches the engine, and has no setting for that.
It also loads the tokenizer once more to find the chat template, which it would do only after the engine is ready.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm.renderers import base, hf
from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin

from strata_patches.replace import replace


def apply() -> None:
    @replace(base, "maybe_make_thread_pool", expects=("tokenizer", "copies"))
    def make_empty_pool(stock: Any, tokenizer: Any, copies: int) -> Any:
        return stock(tokenizer, 0)  # a call that finds the pool empty adds a copy to it

    @replace(base.BaseRenderer, "start_mm_warmup_in_background")  # called once the engine is launched
    def fill_pool(stock: Any, self: Any) -> None:
        stock(self)
        if isinstance(self.tokenizer, ThreadSafeHFTokenizerMixin):
            copies = self.model_config.renderer_num_workers + 1
            with ThreadPoolExecutor(copies) as threads:
                list(threads.map(self.tokenizer.encode, [""] * copies))
            hf.resolve_chat_template(self.tokenizer, None, None, model_config=self.model_config)  # which is cached
