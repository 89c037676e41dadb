"""The tensors that nothing has claimed yet. Each is claimed once, with the shape that the metadata implies."""

import re
from dataclasses import replace
from pathlib import Path

from strata_kernels.quants.types import F8_E4M3, F32, NVFP4
from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN, NGRAM_TABLE, FileTensor
from strata_vllm.formats.quoting import quote, quote_all
from strata_vllm.formats.scaling import Scaling, Stored

_LOOKED_UP = ("token_embd.weight", NGRAM_TABLE)  # their rows are read as they lie


class Inventory:
    def __init__(self, path: Path, tensors: dict[str, FileTensor]) -> None:
        self._path = path
        self._tensors = dict(tensors)
        self._scaled_roles = {_role(name.removesuffix(".scale")) for name in tensors if name.endswith(".scale")}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, shape: tuple[int, ...]) -> FileTensor:
        if name not in self._tensors:
            raise StrataError(f"{self._path} lacks the tensor {quote(name)}. {DOWNLOAD_AGAIN}")
        tensor = self._tensors.pop(name)
        if _trimmed(tensor.shape) != _trimmed(shape):
            raise StrataError(
                f"{tensor.path}: tensor {quote(name)} has shape {tensor.shape}, but the metadata implies {shape}. "
                f"{DOWNLOAD_AGAIN}"
            )
        module, may_be_scaled = name.removesuffix(".weight"), len(shape) > 1 and name not in _LOOKED_UP
        is_scaled = tensor.qtype == F8_E4M3 or (tensor.qtype == NVFP4 and may_be_scaled and self._was_scaled(module))
        return replace(tensor, shape=shape, scaling=self._take_scale(module, shape[:-2]) if is_scaled else None)

    def _was_scaled(self, module: str) -> bool:
        """The converter leaves a scale of 1 out, so one is only missed if other tensors show that there was one."""
        return f"{module}.input_scale" in self or _role(module) in self._scaled_roles

    def _take_scale(self, module: str, num_matrices: tuple[int, ...]) -> Scaling:
        self._tensors.pop(f"{module}.input_scale", None)  # activations are not quantized
        return Scaling(self.take_floats(f"{module}.scale", num_matrices or (1,)))

    def take_floats(self, name: str, shape: tuple[int, ...]) -> Stored:
        tensor = self.take(name, shape)
        if tensor.qtype != F32:
            raise StrataError(
                f"{tensor.path}: tensor {quote(name)} is {tensor.qtype.name}, but must be F32. {DOWNLOAD_AGAIN}"
            )
        return Stored(name, tensor.path, tensor.offset, "F32", shape)

    def take_rows(self, merged_name: str, rows: dict[str, int], columns: int) -> list[FileTensor]:
        """Matrices that a file holds either under their own names or stacked, in this order, as one tensor."""
        if merged_name not in self or any(name in self for name in rows if name != merged_name):
            return [self.take(name, (count, columns)) for name, count in rows.items()]
        merged = self.take(merged_name, (sum(rows.values()), columns))
        parts, offset = [], merged.offset
        for count in rows.values():
            parts.append(replace(merged, offset=offset, shape=(count, columns)))
            offset += parts[-1].num_bytes
        return parts

    def take_prefixed(self, prefixes: tuple[str, ...]) -> dict[str, FileTensor]:
        return {name: self._tensors.pop(name) for name in list(self._tensors) if name.startswith(prefixes)}

    def check_empty(self) -> None:
        if self._tensors:
            raise StrataError(
                f"{self._path} has tensors that Strata has no place for: {quote_all(self._tensors)}. "
                "Ignoring them could change the answers. Use a file made by upstream llama.cpp, or BF16 safetensors."
            )


def _role(module: str) -> str:
    return re.sub(r"^blk\.\d+\.", "", module)


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """ggml does not tell [1, n] from [n], and its tools write either."""
    return _trimmed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape
