"""Sparse matrices: their products, the derivatives of those, and their statistics."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._linalg import abs2, take
from jsvd._operators.chunks import Chunks
from jsvd._operators.matrix import Table
from jsvd._pytree import pytree
from jsvd._tangents import is_perturbed


@pytree
class Sparse(Table):
    """A sparse matrix, laid out by rows and by columns so that both products are gathers."""

    by_rows: Chunks
    by_columns: Chunks

    @property
    def shape(self) -> tuple[int, int]:
        return self.by_rows.n_rows, self.by_columns.n_rows

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.by_rows.values.dtype

    def astype(self, dtype: np.dtype[Any]) -> "Sparse":
        layouts = self.by_rows, self.by_columns
        return Sparse(*(chunks.with_values(chunks.values.astype(dtype)) for chunks in layouts))

    def matmat(self, V: Array) -> Array:
        return _product(self.by_rows, self.by_columns, V)

    def rmatmat(self, U: Array) -> Array:
        return _product(self.by_columns, self.by_rows, U.conj()).conj()

    def cost(self, width: int) -> float:
        entries = self.by_rows.values.size + self.by_columns.values.size
        return entries * (5e-10 + 6e-11 * width) + sum(self.shape) * 5e-10 * width

    def column_sums(self, weights: Array | None) -> Array:
        return self._add_columns(self.by_columns.values, weights)

    def squared_distance(self, row: Array, weights: Array | None, scale: Array) -> Array:
        x, row = self.by_columns.values * scale, row * scale
        centre, stored = take(row, self.by_columns.row)[:, None], x != 0
        # Zeros are counted by column below. The second form gives a stored zero its derivative.
        squares = jnp.where(stored, abs2(x - centre), abs2(x) - 2 * (x * centre.conj()).real)
        total = self.shape[0] if weights is None else weights.sum()
        zeros = total - self._add_columns(stored.astype(squares.dtype), weights)
        return self._add_columns(squares, weights).sum() + (zeros * abs2(row)).sum()

    def _add_columns(self, entries: Array, weights: Array | None) -> Array:
        if weights is not None:
            entries = entries * take(weights, self.by_columns.columns)
        return self.by_columns.add_chunks(entries.sum(1))


@jax.custom_jvp
def _product(A: Chunks, At: Chunks, V: Array) -> Array:
    """Return `A @ V`, where `At` holds the transpose of `A`."""
    return A.multiply(V)


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _product_jvp(primals: tuple[Chunks, Chunks, Array], tangents: Any) -> tuple[Array, Array]:
    (A, At, V), (dA, _, dV) = primals, tangents
    product = _product(A, At, V)
    tangent = _transposable_product(A, At, dV) if is_perturbed(dV) else jnp.zeros_like(product)
    if is_perturbed(dA.values):
        tangent = tangent + A.with_values(dA.values).multiply_by_columns(V)
    return product, tangent


def _transposable_product(A: Chunks, At: Chunks, V: Array) -> Array:
    """Return `A @ V` in a form whose cotangent for `V` comes from the fast kernel on `At`.

    JAX would transpose the gathers into scatters, which are slow and sum inaccurately. The public
    way to supply a transpose that also batches is `custom_linear_solve`, and a product is a solve:

        [ I  0] [  V ]   [V]
        [-A  I] [A V ] = [0]
    """

    n = len(V)

    def system(x: Array) -> Array:
        return x.at[n:].add(-A.multiply_by_columns(x[:n]))

    def solve(_: object, b: Array) -> Array:
        return b.at[n:].add(A.multiply(b[:n]))

    def transpose_solve(_: object, b: Array) -> Array:
        return b.at[:n].add(At.multiply(b[n:]))

    # Under `shard_map` the vector must vary over the devices, as the matrix does.
    V = V * jnp.ones_like(A.values, V.dtype, shape=())
    stacked = jnp.pad(V, ((0, A.n_rows), (0, 0)))
    return lax.custom_linear_solve(system, stacked, solve, transpose_solve)[n:]
