"""Copy the tokenizer for the renderer's threads while the engine starts, and not before it.

A copy of a large vocabulary takes seconds. vLLM makes them before it launches the engine, and has no setting for that.
It also loads the tokenizer once more to find the chat template, which it would do only after the engine is ready.
"""

import threading
from typing import Any

from vllm.renderers import base, hf
from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin

from strata_patches.replace import replace

DELAY_SECONDS = 1.0  # copying holds the GIL, and the engine does nothing until this process has answered its greeting


def apply() -> None:
    @replace(base, "maybe_make_thread_pool", expects=("tokenizer", "copies"))
    def make_empty_pool(stock: Any, tokenizer: Any, copies: int) -> Any:
        return stock(tokenizer, 0)  # a call that finds the pool empty adds a copy to it

    @replace(base.BaseRenderer, "start_mm_warmup_in_background")  # called once the engine is launched
    def fill_pool_soon(stock: Any, self: Any) -> None:
        stock(self)
        if isinstance(self.tokenizer, ThreadSafeHFTokenizerMixin):
            threading.Timer(DELAY_SECONDS, _fill_pool, [self]).start()


def _fill_pool(renderer: Any) -> None:
    for _ in range(renderer.model_config.renderer_num_workers + 1):  # at once, or they would share one copy
        threading.Thread(target=renderer.tokenizer.encode, args=[""]).start()
    hf.resolve_chat_template(renderer.tokenizer, None, None, model_config=renderer.model_config)  # which is cached
