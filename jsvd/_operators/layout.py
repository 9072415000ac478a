"""Cutting the rows of a CSR matrix into the chunks that the product kernel reads."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jsvd._operators.chunks import Chunks

#: Rows with more entries are summed in two levels.
LONGEST_PLAIN = 8192
_WIDTHS = np.arange(2, 25)
#: XLA unrolls the loop over 8 columns for narrower chunks, and then does not vectorise it.
_VECTORISED, _SCALAR_COST = 14, 2
#: Adding a chunk to its row costs as much as this many of its entries.
_CHUNK_OVERHEAD = 4


def chunk_width(lengths: np.ndarray) -> int:
    """Return the width that makes products cheapest, for rows of these lengths."""
    distinct, counts = np.unique(lengths, return_counts=True)
    chunks = -(-distinct // _WIDTHS[:, None]) @ counts
    gathering = _WIDTHS * np.where(_WIDTHS < _VECTORISED, _SCALAR_COST, 1)
    return int(_WIDTHS[np.argmin(chunks * (gathering + _CHUNK_OVERHEAD))])


def chunk_counts(indptr: Any, width: int) -> Any:
    """Count the chunks of each row."""
    return -((indptr[:-1] - indptr[1:]) // width)


def lay_out(values: Any, indices: Any, indptr: Any, width: int, count: int, longest: int) -> Chunks:
    """Cut CSR arrays into `count` chunks, with NumPy if they are NumPy arrays.

    `count` may exceed the need, and `longest` bounds the length of a row.
    """
    xp, n_rows = indptr.__array_namespace__(), len(indptr) - 1
    rows, per_row = xp.arange(n_rows, dtype=xp.int32), chunk_counts(indptr, width)
    if xp is jnp:
        row: Any = jnp.repeat(rows, per_row, total_repeat_length=count)
    else:
        row = np.pad(rows.repeat(per_row), (0, count - per_row.sum()), constant_values=n_rows - 1)
    before = xp.cumsum(per_row, dtype=xp.int32) - per_row
    start = indptr.take(row) + (xp.arange(count, dtype=xp.int32) - before.take(row)) * width
    stored = xp.tri(width + 1, width, -1, bool).take(indptr[1:].take(row) - start, 0, mode="clip")

    def spread(entries: Any, dtype: Any) -> Any:
        if xp is jnp:
            return jnp.where(stored, entries[start[:, None] + jnp.arange(width)], 0)
        out = aligned_empty(stored.shape, dtype)
        out.fill(0)
        out[stored] = entries
        return out

    arrays = spread(values, values.dtype), spread(indices, np.int32), row
    return Chunks(*arrays, n_rows, longest > LONGEST_PLAIN)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Allocate a NumPy array that XLA's CPU backend can use without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + 64, np.uint8)
    offset = -buffer.ctypes.data % 64
    return buffer[offset : offset + size].view(dtype).reshape(shape)
