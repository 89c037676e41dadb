"""Run the functions that vLLM marks with torch.compile as they are written, such as its router for groups of experts.

Its setting for compilation does not reach them. Tracing one takes seconds, and in a rehearsal it never ends: torch
makes its fake zeros with `empty`, which is then `zeros`. A decode step is one graph anyway.
"""

import torch


def apply() -> None:
    torch.compiler.set_stance("force_eager")
