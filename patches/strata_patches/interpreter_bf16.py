"""Teach Triton's interpreter bfloat16.

The interpreter stores bfloat16 as uint16, and adds, multiplies and converts the raw bits. Serving with no GPU and the
kernel tests both run bfloat16 kernels through it. Triton has no hook for a dtype's arithmetic.
"""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from strata_patches.replace import replace


def _widen(value: TensorHandle) -> TensorHandle:
    if value.dtype.scalar != tl.bfloat16:
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(values: np.ndarray) -> TensorHandle:
    bits = np.asarray(values, np.float32).view(np.uint32)
    rounded_to_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(rounded_to_even.astype(np.uint16), tl.bfloat16)


def apply() -> None:
    @replace(InterpreterBuilder, "binary_op", expects=("lhs", "rhs", "op"))
    def binary_op(stock: Any, self: Any, lhs: TensorHandle, rhs: TensorHandle, op: Any) -> TensorHandle:
        result = stock(self, _widen(lhs), _widen(rhs), op)
        if result.data.dtype == bool:  # the stock label is the operands' type, which a broadcast would convert to
            return TensorHandle(result.data, tl.int1)
        return _narrow(result.data) if lhs.dtype.scalar == tl.bfloat16 else result

    @replace(InterpreterBuilder, "create_dot", expects=("a", "b"))
    def create_dot(stock: Any, self: Any, a: TensorHandle, b: TensorHandle, *rest: Any) -> TensorHandle:
        return stock(self, _widen(a), _widen(b), *rest)

    @replace(InterpreterBuilder, "cast_impl", expects=("src", "dst_type"))
    def cast_impl(stock: Any, self: Any, src: TensorHandle, dst_type: Any) -> TensorHandle:
        return _narrow(_widen(src).data) if dst_type.scalar == tl.bfloat16 else stock(self, _widen(src), dst_type)

    InterpreterBuilder.get_bf16 = lambda self, value: _narrow(np.array([value]))
