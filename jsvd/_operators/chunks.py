"""The sparse product kernel, and the layout that it reads.

Each row is cut into chunks of equal width, the last one padded with zeros. A product gathers and
adds within every chunk, which XLA vectorises and runs on all cores, and then adds up each row's
chunks.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._linalg import take
from jsvd._pytree import pytree, static

#: Columns multiplied at a time. It bounds the temporary memory by the size of the matrix.
PANEL = 16
_WIDEST_CHUNK = 24
#: Adding a chunk to its row costs as much as this many of its entries.
_CHUNK_OVERHEAD = 4
#: Rows with more entries are summed in two levels, to keep the rounding error small.
LONGEST_PLAIN = 8192


@pytree
class Chunks:
    """The rows of a sparse matrix, in chunks."""

    values: Array  # (chunks, width)
    columns: Array  # (chunks, width)
    row: Array  # (chunks,), ascending
    n_rows: int = static()
    long_rows: bool = static()

    def with_values(self, values: Array) -> "Chunks":
        """Return the same pattern with other values."""
        return dataclasses.replace(self, values=values)

    def add_chunks(self, parts: Array) -> Array:
        """Add up `parts`, one for each chunk, by row."""
        if not self.long_rows:
            return _add_sorted(parts, self.row, self.n_rows)
        count = len(self.row)
        run = math.isqrt(count) + 1
        group = self.row + jnp.arange(count, dtype=self.row.dtype) // run
        groups = self.n_rows + run
        # Unused groups hold zeros, so any row will do for them.
        row = jnp.zeros(groups, self.row.dtype).at[group].set(self.row, indices_are_sorted=True)
        return jax.ops.segment_sum(_add_sorted(parts, group, groups), row, self.n_rows)

    def multiply(self, V: Array) -> Array:
        """Return the product with the dense matrix `V`."""
        return by_panels(self._multiply_panel, V)

    @jax.jit
    def _multiply_panel(self, V: Array) -> Array:
        terms = (
            self.values[:, j, None] * take(V, self.columns[:, j])
            for j in range(self.values.shape[1])
        )
        return self.add_chunks(sum(terms, next(terms)))

    def multiply_by_columns(self, V: Array) -> Array:
        """Return `multiply(V)` more slowly, in a form whose derivatives need little memory."""

        @jax.checkpoint
        def column(v: Array) -> Array:
            return self.add_chunks((self.values * take(v, self.columns)).sum(1))

        result: Array = lax.map(column, V.T).T
        return result


def by_panels(f: Callable[[Array], Array], V: Array) -> Array:
    """Apply the columnwise function `f` to `V`, a few columns at a time."""
    width = V.shape[1]
    if width <= PANEL:
        return f(V)

    def fill(i: Array, out: Array) -> Array:
        # Both slices clamp alike, so the last panel overlaps its neighbour.
        panel = f(lax.dynamic_slice_in_dim(V, i * PANEL, PANEL, 1))
        return lax.dynamic_update_slice_in_dim(out, panel, i * PANEL, 1)

    like = f(V[:, :PANEL])
    out = jnp.zeros_like(like, shape=(len(like), width))
    result: Array = lax.fori_loop(0, -(-width // PANEL), fill, out)
    return result


def chunk_width(lengths: np.ndarray) -> int:
    """Return the width that makes products cheapest, for rows of these lengths."""
    distinct, counts = np.unique(lengths, return_counts=True)
    widths = np.arange(2, _WIDEST_CHUNK + 1)
    chunks = -(-distinct // widths[:, None]) @ counts
    return int(widths[np.argmin(chunks * (widths + _CHUNK_OVERHEAD))])


def chunk_count(indptr: np.ndarray, width: int) -> int:
    """Count the chunks of a concrete pattern."""
    return max(1, int((-(-np.diff(indptr) // width)).sum()))


def lay_out(values: Any, indices: Any, indptr: Any, width: int, count: int, longest: int) -> Chunks:
    """Cut CSR arrays into `count` chunks, with NumPy if they are NumPy arrays.

    `count` may exceed the need, and `longest` bounds the length of a row.
    """
    xp = indptr.__array_namespace__()
    n_rows = len(indptr) - 1
    per_row = -(-xp.diff(indptr) // width)
    ends = xp.cumsum(per_row, dtype=xp.int32)
    chunk = xp.arange(count, dtype=xp.int32)
    row = xp.minimum(xp.searchsorted(ends, chunk, side="right"), n_rows - 1).astype(xp.int32)
    start = indptr[row] + (chunk - (ends - per_row)[row]) * width
    stored = xp.arange(width, dtype=xp.int32) < (indptr[row + 1] - start)[:, None]

    def spread(entries: Any, dtype: Any) -> Any:
        if xp is jnp:
            return jnp.where(stored, entries[start[:, None] + jnp.arange(width)], 0)
        out = aligned_empty(stored.shape, dtype)
        out.fill(0)
        out[stored] = entries
        return out

    return Chunks(
        spread(values, values.dtype),
        spread(indices, np.int32),
        row,
        n_rows,
        longest > LONGEST_PLAIN,
    )


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Allocate a NumPy array that XLA's CPU backend can use without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + 64, np.uint8)
    offset = -buffer.ctypes.data % 64
    return buffer[offset : offset + size].view(dtype).reshape(shape)


def _add_sorted(parts: Array, ids: Array, count: int) -> Array:
    total = jnp.zeros_like(parts, shape=(count, *parts.shape[1:]))
    return total.at[ids].add(
        parts, indices_are_sorted=True, mode="promise_in_bounds", wrap_negative_indices=False
    )
