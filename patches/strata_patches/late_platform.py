"""Change vLLM's platform after it has been chosen.

vLLM chooses while it is imported, and its modules each keep a reference to the one instance. `LLM(...)` can only ask
for Strata later than that.
"""

from vllm.platforms import current_platform


def apply(platform_class: type) -> None:
    if not isinstance(current_platform, platform_class):
        current_platform.__class__ = platform_class
