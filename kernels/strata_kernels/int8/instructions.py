"""The PTX that Triton has no words for. As in `matmul/window.py`, tensors have an element for each thread. Needs sm_80.

An address in shared memory is a register plus a constant, which the instruction adds for nothing.
"""

import triton
import triton.language as tl


@triton.jit
def start_copy(target: tl.tensor, AT: tl.constexpr, base: tl.tensor, sixteens: tl.tensor) -> None:
    """Of the 16 bytes at `base + 16 * sixteens`, or of nothing if that count is negative."""
    tl.inline_asm_elementwise(_copy(AT), "=r,r,l,r", [target, base.to(tl.int64), sixteens], tl.int32, False, 1)


@triton.constexpr_function
def _copy(at: int) -> str:
    source = "{ .reg .pred p; .reg .b64 source; setp.ge.s32 p, $3, 0; mad.wide.u32 source, $3, 16, $2;"
    return f"{source} @p cp.async.cg.shared.global [$1 + {at}], [source], 16; mov.b32 $0, 0; }}"


@triton.jit
def store_words(target: tl.tensor, AT: tl.constexpr, words: tl.tuple) -> None:
    """One, two or four."""
    inputs = (target,)
    inputs += words
    tl.inline_asm_elementwise(_store(AT, len(words)), _operands(1, len(inputs)), inputs, tl.int32, False, 1)


@triton.constexpr_function
def _store(at: int, count: int) -> str:
    words = ", ".join(f"${2 + i}" for i in range(count))
    return f"st.shared{f'.v{count}' * (count > 1)}.b32 [$1 + {at}], {{{words}}}; mov.b32 $0, 0;"


@triton.constexpr_function
def _operands(num_results: int, num_inputs: int) -> str:
    return ",".join(["=r"] * num_results + ["r"] * num_inputs)


@triton.jit
def load_two_floats(source: tl.tensor, AT: tl.constexpr) -> tl.tuple:
    return tl.inline_asm_elementwise(_two_floats(AT), "=f,=f,r", [source], (tl.float32, tl.float32), False, 1)


@triton.constexpr_function
def _two_floats(at: int) -> str:
    return f"ld.shared.v2.f32 {{$0, $1}}, [$2 + {at}];"


@triton.jit
def load_fragments(source: tl.tensor, AT: tl.constexpr) -> tl.tuple:
    """Thread 8i + g of a warp names 16 bytes. Thread 4g + t gets word t of them as its result i."""
    return tl.inline_asm_elementwise(
        _fragments(AT), "=r,=r,=r,=r,r", [source], (tl.uint32, tl.uint32, tl.uint32, tl.uint32), False, 1
    )


@triton.constexpr_function
def _fragments(at: int) -> str:
    return f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{$0, $1, $2, $3}}, [$4 + {at}];"


@triton.jit
def multiply_codes(weights: tl.tuple, x: tl.tuple, starts: tl.tuple) -> tl.tuple:
    """Fragments of 16 rows times those of 8 vectors, over 16 or 32 columns. The int32 sums are read as float32."""
    return tl.inline_asm_elementwise(
        _product(len(x)), _operands(4, 3 * len(x) + 4), weights + x + starts,
        (tl.float32, tl.float32, tl.float32, tl.float32), False, 1,
    )  # fmt: skip


@triton.constexpr_function
def _product(num_words: int) -> str:
    inputs = "{$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13}" if num_words == 2 else "{$4,$5}, {$6}, {$7,$8,$9,$10}"
    return f"mma.sync.aligned.m16n8k{16 * num_words}.row.col.s32.s8.s8.s32 {{$0,$1,$2,$3}}, {inputs};"
