"""Copying packed rows and their grids into shared memory, for the decoders to read there. Needs sm_80.

A warp's decoders read a few bytes from each of eight rows, and gather from the grid. In global memory, such a load
takes a pass through the L1 for each line that it touches. As in `window.py`, tensors have an element for each thread.
"""

import triton
import triton.language as tl


@triton.jit
def copy_to_shared(
    bases: tl.tuple,
    num_rows: tl.tensor,
    grid: tl.tensor,
    last_grid: tl.tensor,
    FORMATS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tuple:
    """Copy ROWS rows, or `num_rows` if fewer, from one or two bases aligned to 16 bytes. Returns bases and grids."""
    thread, copies = tl.arange(0, 32 * WARPS)[:, None], ()
    for i in tl.static_range(len(bases)):
        copies += (_start_rows(bases[i], num_rows, thread, FORMATS[i], ROWS, COLUMNS),)
    first = _start_grid(grid, thread, FORMATS[0])
    last = first if FORMATS[1].name == FORMATS[0].name else _start_grid(last_grid, thread, FORMATS[1])
    # The decoders' loads are pure: only their need of this zero keeps them behind the wait.
    zero = tl.inline_asm_elementwise(
        "cp.async.wait_all; bar.sync 0; mov.b32 $0, 0;", "=r,r", [thread], tl.int32, is_pure=False, pack=1
    )
    return copies[0] + zero, copies[len(bases) - 1] + zero, first + zero, last + zero


@triton.jit
def _start_rows(
    base: tl.tensor,
    num_rows: tl.tensor,
    thread: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    ROW_BYTES: tl.constexpr = COLUMNS // FORMAT.block_weights * FORMAT.block_bytes
    return _start_copy(base, tl.minimum(num_rows, ROWS) * ROW_BYTES, thread, ROWS * ROW_BYTES, "cg")


@triton.jit
def _start_grid(grid: tl.tensor, thread: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return _start_copy(grid, FORMAT.grid_bytes, thread, FORMAT.grid_bytes, "ca") if FORMAT.grid_bytes else 0


@triton.jit
def _start_copy(
    source: tl.tensor, num_bytes: tl.tensor, thread: tl.tensor, ROOM: tl.constexpr, CACHING: tl.constexpr
) -> tl.tensor:
    """Returns the copy's address."""
    target = tl.inline_asm_elementwise(_allocation(ROOM), "=r,r", [thread], tl.int32, is_pure=False, pack=1)
    own_source, own_target, left = (source + 16 * thread).to(tl.int64), target + 16 * thread, num_bytes - 16 * thread
    for at in tl.static_range(0, ROOM, 16 * thread.shape[0]):
        tl.inline_asm_elementwise(
            _copy(CACHING, at), "=r,r,l,r", [own_target, own_source, left], tl.int32, is_pure=False, pack=1
        )
    return target


@triton.constexpr_function
def _allocation(num_bytes: int) -> str:
    """With a spare word, which unaligned loads read and ignore."""
    return f"{{ .shared .align 16 .b8 shared_rows[{num_bytes + 4}]; mov.u32 $0, shared_rows; }}"


@triton.constexpr_function
def _copy(caching: str, at: int) -> str:
    copy = f"cp.async.{caching}.shared.global [$1 + {at}], [$2 + {at}], 16"
    return f"{{ .reg .pred p; setp.gt.s32 p, $3, {at}; @p {copy}; mov.b32 $0, 0; }}"
