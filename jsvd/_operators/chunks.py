"""The sparse product kernel.

Each row is cut into chunks of equal width, the last one padded with zeros. A product gathers and
adds within every chunk, which XLA vectorises and runs on all cores, and then adds up each row's
chunks.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsvd._linalg import take
from jsvd._pytree import pytree, static
from jsvd._sums import sum_of_products

#: Columns multiplied at a time. It bounds the temporary memory by the size of the matrix.
PANEL = 16


@pytree
class Chunks:
    """The rows of a sparse matrix, in chunks."""

    values: Array  # (chunks, width)
    columns: Array  # (chunks, width)
    row: Array  # (chunks,), ascending
    n_rows: int = static()
    #: Whether to sum in two levels, by runs of chunks, to keep the rounding error small.
    long_rows: bool = static()

    def with_values(self, values: Array) -> "Chunks":
        """Return the same pattern with other values."""
        return dataclasses.replace(self, values=values)

    def add_chunks(self, parts: Array) -> Array:
        """Add up `parts`, one for each chunk, by row."""
        n, row = self.n_rows, self.row
        if not self.long_rows:
            return _add_at(jnp.zeros_like(parts, shape=(n, *parts.shape[1:])), row, parts)
        # The chunks of a run that share the row of its first one are added in a spare row.
        run = math.isqrt(len(row)) + 1
        leaders, spare = row[::run], n + jnp.arange(len(row), dtype=row.dtype) // run
        target = jnp.where(row == leaders.repeat(run)[: len(row)], spare, row)
        total = jnp.zeros_like(parts, shape=(n + len(leaders), *parts.shape[1:]))
        total = _add_at(total, target, parts)
        return _add_at(total, leaders, total[n:])[:n]

    def multiply(self, V: Array) -> Array:
        """Return the product with the dense matrix `V`."""
        return by_panels(self._multiply_panel, V)

    @jax.jit
    def _multiply_panel(self, V: Array) -> Array:
        index = range(self.values.shape[1])
        values = (self.values[:, j, None] for j in index)
        rows = (take(V, self.columns[:, j]) for j in index)
        return self.add_chunks(sum_of_products(values, rows))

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


def _add_at(total: Array, index: Array, parts: Array) -> Array:
    return total.at[index].add(parts, mode="promise_in_bounds", wrap_negative_indices=False)
