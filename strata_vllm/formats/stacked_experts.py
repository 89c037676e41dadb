"""Experts that safetensors hold as one tensor for a layer, and not row by row: as transposed floats, or interleaved."""

from pathlib import Path

from strata_kernels.quants.types import BY_NAME, MXFP4
from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN, FileTensor
from strata_vllm.formats.quantized import require_scales
from strata_vllm.formats.quoting import quote
from strata_vllm.formats.safetensors import FLOATS
from strata_vllm.formats.scaling import Scaling, Stored

Matrices = tuple[FileTensor, ...]  # by expert


def transposed_blocks(tensors: dict[str, Stored], hidden: int) -> dict[str, int]:
    """Each with its experts' width. A square down could be either way, and is taken for rows."""
    downs = (each for name, each in tensors.items() if name.endswith(".experts.down_proj") and len(each.shape) == 3)
    return {
        each.name.removesuffix(".down_proj"): each.shape[1]
        for each in downs
        if each.dtype in FLOATS and each.shape[1] != each.shape[2] == hidden
    }


def take_stacked(
    folder: Path, tensors: dict[str, Stored], block: str, shape: tuple[int, int, int], is_interleaved: bool
) -> tuple[Matrices, Matrices, Matrices]:
    """Gate, up and down. Their tensors are removed from `tensors`. Interleaved ones have biases, and may be MXFP4."""
    num_experts, width, hidden = shape

    def take(name: str, dtypes: tuple[str, ...], *shape: int) -> Stored:
        if not (tensor := tensors.pop(name, None)):
            raise StrataError(f"{folder} lacks the tensor {quote(name)}. {DOWNLOAD_AGAIN}")
        require_scales(tensor, dtypes, (num_experts, *shape))
        return tensor

    def take_matrices(name: str, rows: int, columns: int, parts: tuple[str, ...]) -> list[Matrices]:
        all_rows, scales = rows * len(parts), None
        if is_float := name in tensors or not is_interleaved:
            weights = take(name, FLOATS, columns, all_rows)
        else:
            weights = take(f"{name}_blocks", ("U8",), all_rows, columns // 32, 16)
            scales = take(f"{name}_scales", ("U8", "F8_E8M0"), all_rows, columns // 32)
        biases = take(f"{name}_bias", FLOATS, all_rows) if is_interleaved else None
        qtype = BY_NAME[weights.dtype] if is_float else MXFP4

        def matrix(expert: int, part: str) -> FileTensor:
            own_scales, own_biases = (each.item(expert) if each else None for each in (scales, biases))
            scaling = Scaling(scales=own_scales, biases=own_biases, is_transposed=is_float, part=part)
            return FileTensor(weights.name, weights.path, weights.item(expert).offset, (rows, columns), qtype, scaling)

        return [tuple(matrix(expert, part) for expert in range(num_experts)) for part in parts]

    if not width or width % 32 or hidden % 32:
        raise StrataError(
            f"{folder}: an expert is {width} by {hidden}, and Strata needs multiples of 32. "
            "Serve it without --plugin strata."
        )
    parts = ("EVEN_ROWS", "ODD_ROWS") if is_interleaved else ("FIRST_HALF", "SECOND_HALF")
    gate, up = take_matrices(f"{block}.gate_up_proj", width, hidden, parts)
    (down,) = take_matrices(f"{block}.down_proj", hidden, width, ("WHOLE",))
    return gate, up, down
