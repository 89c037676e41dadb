"""Computes a vision tower. Its weights stay in their file, and visit the device one block at a time."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import accumulate, pairwise

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from strata_vllm.layers.floats import FLOAT_TYPES
from strata_vllm.models.common.tower import ROWS, Tower

EPSILON, ROPE_THETA = 1e-6, 10000.0  # the model's code fixes them. An mmproj states the text model's epsilon.
_STORED_AS = {qtype: dtype for dtype, qtype in FLOAT_TYPES.items()}
_SMALL_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]  # torch's own; neither keeps the scores

Module = dict[str, torch.Tensor]


class TowerRunner:
    """The residual, the norms and the rotation are in 32 bits. Patches are in the order of the tokens they make."""

    def __init__(self, tower: Tower, device: torch.device, dtype: torch.dtype) -> None:
        self._tower, self._shape, self._device, self._token_dtype = tower, tower.shape, device, dtype
        self._dtype = dtype if device.type == "cuda" else torch.float32

    @torch.inference_mode()
    def run(self, pictures: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """From uint8 [height, width, 3] to [tokens, the model's width], both in RAM."""
        shape = self._shape
        grids = [(len(each) // shape.patch_size, each.shape[1] // shape.patch_size) for each in pictures]
        spans = [slice(*ends) for ends in pairwise(accumulate((rows * columns for rows, columns in grids), initial=0))]
        x = torch.empty(spans[-1].stop, shape.hidden_size, dtype=torch.float32, device=self._device)
        self._embed(pictures, grids, [x[span] for span in spans])
        angles = torch.cat([self._angles(*grid) for grid in grids]).to(self._device)[:, None, None]
        rotation = angles.cos(), angles.sin()
        qkv = x.new_empty(len(x), 3, shape.num_heads, shape.hidden_size // shape.num_heads, dtype=self._dtype)
        with sdpa_kernel(_SMALL_ATTENTION) if x.is_cuda else nullcontext():
            for index in range(shape.depth):
                self._block(self._load(f"blocks.{index}."), x, qkv, rotation, spans)
        del qkv
        tokens = self._merge(self._load("merger."), x)
        return list(tokens.split([rows * columns // shape.token_patches for rows, columns in grids]))

    def _embed(self, pictures: Sequence[torch.Tensor], grids: list[tuple[int, int]], outs: list[torch.Tensor]) -> None:
        side, table_side = self._shape.patch_size, self._shape.table_side
        kernel = self._load("patch_embed.", torch.float32)
        table = self._load("pos_embed.", torch.float32)["weight"].T.reshape(1, -1, table_side, table_side)
        mean, deviation = (table.new_tensor(each)[:, None] for each in (self._tower.mean, self._tower.deviation))
        for pixels, (rows, columns), out in zip(pictures, grids, outs, strict=True):
            positions = functional.interpolate(table, (rows, columns), mode="bilinear", align_corners=True)
            in_order = self._by_token(positions[0].permute(1, 2, 0))
            out.view(in_order.shape).copy_(in_order)
            patches = self._by_token(pixels.view(rows, side, columns, side, 3).permute(0, 2, 4, 1, 3))
            for part, values in zip(out.split(ROWS), patches.reshape(-1, 3, side * side).split(ROWS), strict=True):
                normalized = values.to(self._device).float().div_(255).sub_(mean).div_(deviation)
                part += _linear(normalized.flatten(1), kernel, "proj")

    def _angles(self, rows: int, columns: int) -> torch.Tensor:
        """Half of a head's pairs turn with the patch's row, and half with its column."""
        count = self._shape.hidden_size // self._shape.num_heads // 4
        rates = ROPE_THETA ** -(torch.arange(count, dtype=torch.float32, device="cpu") / count)
        places = torch.cartesian_prod(*(torch.arange(size, device="cpu") for size in (rows, columns)))
        return (self._by_token(places.view(rows, columns, 2)).reshape(-1, 2, 1) * rates).flatten(1)

    def _block(
        self, block: Module, x: torch.Tensor, qkv: torch.Tensor, rotation: Sequence[torch.Tensor], spans: list[slice]
    ) -> None:
        for part in _parts(slice(0, len(x))):
            qkv[part].flatten(1).copy_(_linear(_norm(x[part], block, "norm1"), block, "attn.qkv"))
            (first, second), (cos, sin) = qkv[part, :2].float().chunk(2, -1), (each[part] for each in rotation)
            qkv[part, :2] = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
        for span in spans:  # a picture attends only to itself
            keys, values = (qkv[None, span, index].transpose(1, 2) for index in (1, 2))
            for part in _parts(span):
                attended = functional.scaled_dot_product_attention(qkv[None, part, 0].transpose(1, 2), keys, values)
                rows = x[part]
                rows += _linear(attended[0].transpose(0, 1).flatten(1), block, "attn.proj")
                wide = functional.gelu(
                    _linear(_norm(rows, block, "norm2"), block, "mlp.linear_fc1"), approximate="tanh"
                )
                rows += _linear(wide, block, "mlp.linear_fc2")

    def _merge(self, merger: Module, x: torch.Tensor) -> torch.Tensor:
        def merged(patches: torch.Tensor) -> torch.Tensor:
            joined = _norm(patches, merger, "norm").view(len(patches) // self._shape.token_patches, -1)
            tokens = _linear(functional.gelu(_linear(joined, merger, "linear_fc1")), merger, "linear_fc2")
            return tokens.to("cpu", self._token_dtype)

        return torch.cat([merged(patches) for patches in x.split(ROWS)])

    def _by_token(self, grid: torch.Tensor) -> torch.Tensor:
        """A view of [rows, columns, ...] in which each token's square of patches is together."""
        side = self._shape.spatial_merge_size
        return grid.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2)

    def _load(self, prefix: str, dtype: torch.dtype | None = None) -> Module:
        module = {}
        for name, weight in self._tower.weights.items():
            if name.startswith(prefix):
                stored = None if weight.restore else _STORED_AS.get(weight.parts[0].qtype)
                wanted = dtype or (torch.float32 if "norm" in name else self._dtype)
                values = weight.read_stored(stored) if stored else weight.read_float()
                if values.itemsize > wanted.itemsize:  # else the device converts it, which is quicker
                    values = values.to(wanted)
                module[name.removeprefix(prefix)] = values.to(self._device).to(wanted)
        return module


def _parts(span: slice) -> Iterator[slice]:
    return (slice(start, min(start + ROWS, span.stop)) for start in range(span.start, span.stop, ROWS))


def _norm(x: torch.Tensor, module: Module, name: str) -> torch.Tensor:
    return functional.layer_norm(x, x.shape[1:], module[f"{name}.weight"], module[f"{name}.bias"], EPSILON)


def _linear(x: torch.Tensor, module: Module, name: str) -> torch.Tensor:
    weight = module[f"{name}.weight"]
    return functional.linear(x.to(weight.dtype), weight, module[f"{name}.bias"])
