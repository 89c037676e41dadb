"""Spans of a matrix's rows, and a mask of those that a product needs. A graph reads the mask as it runs."""

import triton
import triton.language as tl

SPAN_ROWS = tl.constexpr(9216)  # no program's rows lie in two spans
LAST_SPAN = tl.constexpr(62)  # it has all further rows, so that a mask is one positive int64
ALL_SPANS = (2 << LAST_SPAN.value) - 1


def span_of(row: int) -> int:
    return min(row // SPAN_ROWS.value, LAST_SPAN.value)


def wanted_rows(mask: int, num_rows: int) -> list[range]:
    firsts = range(0, num_rows, SPAN_ROWS.value)
    return [range(first, min(first + SPAN_ROWS.value, num_rows)) for first in firsts if mask >> span_of(first) & 1]


@triton.jit
def is_left_out(mask: tl.tensor, row: tl.tensor) -> tl.tensor:
    return (tl.load(mask) >> tl.minimum(row // SPAN_ROWS, LAST_SPAN).to(tl.int64)) & 1 == 0
