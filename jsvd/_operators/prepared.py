"""`jsvd.sparse`: a sparse matrix prepared once, to pass through `jit` and `grad`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jsvd._linalg import take
from jsvd._operators.chunks import Chunks
from jsvd._operators.dense import computing_type
from jsvd._operators.sparse import Sparse
from jsvd._pytree import pytree


@pytree
class SparseMatrix:
    """A sparse matrix prepared by [`sparse`][jsvd.sparse].

    It is a pytree whose only floating-point leaf is `data`. `A @ V` multiplies it with a dense
    vector or matrix.

    Attributes:
        data: The stored values, by row and then by column, with duplicates summed. `A.T` shares
            them, in the same order.
    """

    data: Array
    # In place of values, these two hold each entry's position in `data`, counted from one.
    _by_rows: Chunks
    _by_columns: Chunks

    @property
    def shape(self) -> tuple[int, int]:
        """The row and column counts."""
        return self._by_rows.n_rows, self._by_columns.n_rows

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of `data`."""
        return self.data.dtype

    @property
    def T(self) -> "SparseMatrix":
        """The transpose, at no cost."""
        return SparseMatrix(self.data, self._by_columns, self._by_rows)

    def with_data(self, values: ArrayLike) -> "SparseMatrix":
        """Return a matrix with the same pattern and `values` in place of `data`."""
        values = jnp.asarray(values)
        if values.shape != self.data.shape:
            raise ValueError(
                f"values has shape {values.shape}, but the matrix stores {self.data.shape}. "
                "Pass one value for each entry of A.data."
            )
        return dataclasses.replace(self, data=values)

    def __matmul__(self, V: ArrayLike) -> Array:
        V = jnp.asarray(V)
        if V.ndim not in (1, 2) or len(V) != self.shape[1]:
            raise ValueError(
                f"Cannot multiply a matrix of shape {self.shape} by an array of shape {V.shape}. "
                f"Pass a vector or a matrix with {self.shape[1]} rows."
            )
        product: Array = _multiply(self, V)
        return product

    def __repr__(self) -> str:
        return f"SparseMatrix(shape={self.shape}, data={self.data!r})"


@jax.jit
def gather_values(A: SparseMatrix) -> Sparse:
    """Put the values of `A` into both of its layouts."""
    data = jnp.pad(A.data.astype(computing_type(A.dtype)), (1, 0))
    return Sparse(*(c.with_values(take(data, c.values)) for c in (A._by_rows, A._by_columns)))


@jax.jit
def _multiply(A: SparseMatrix, V: Array) -> Array:
    X = gather_values(A)
    dtype = jnp.result_type(X.dtype, V)
    product = X.astype(dtype).matmat(V.reshape(len(V), -1).astype(dtype))
    return product.reshape(-1, *V.shape[1:])
