"""Dense matrices."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jsvd._factorise import finite_or_zero
from jsvd._linalg import abs2
from jsvd._mesh import explicit_spec
from jsvd._operators.matrix import Table
from jsvd._pytree import pytree, static
from jsvd._sums import CACHE, inner, long_dot

#: XLA in JAX 0.10.2 sums the columns of a wider matrix twenty times slower than it multiplies.
_WIDEST_REDUCED = 4096
_PARTIAL_SUMS = 16


def computing_type(dtype: DTypeLike, name: str = "X") -> np.dtype[Any]:
    """Return the type in which entries of `dtype` are decomposed."""
    dtype = np.dtype(dtype)
    if dtype.kind == "c":
        return jax.dtypes.canonicalize_dtype(np.complex64 if dtype.itemsize == 8 else complex)
    if dtype.kind == "f" and dtype.itemsize >= 8:
        return jax.dtypes.canonicalize_dtype(float)
    if dtype.kind in "biuf" or jnp.issubdtype(dtype, jnp.number):
        return np.dtype(np.float32)
    raise TypeError(f"{name} must hold numbers, but its dtype is {dtype}. Convert it to floats.")


def result_type(dtype: DTypeLike) -> np.dtype[Any]:
    """Return the type of a matrix rebuilt or projected from entries of `dtype`."""
    half = np.dtype(dtype).itemsize == 2 and jnp.issubdtype(dtype, jnp.floating)
    return np.dtype(dtype) if half else computing_type(dtype)


def dense_cost(m: int, n: int, width: int) -> float:
    """Estimate the seconds for one product each way: reading the matrix, then the arithmetic."""
    return m * n * ((3.3e-10 if m * n > CACHE else 8e-11) + 2.4e-11 * width)


@pytree
class Dense(Table):
    """A matrix held as one array."""

    array: Array
    may_split: tuple[bool, bool] = static(default=(False, False))

    @property
    def shape(self) -> tuple[int, int]:
        m, n = self.array.shape
        return m, n

    @property
    def dtype(self) -> np.dtype[Any]:
        return computing_type(self.array.dtype)

    @property
    def split(self) -> tuple[bool, bool]:
        return self.may_split

    @property
    def spec(self) -> tuple[Any, ...]:
        return explicit_spec(self.array)

    def astype(self, dtype: np.dtype[Any]) -> "Dense":
        return dataclasses.replace(self, array=jnp.asarray(self.array, dtype))

    def matmat(self, V: Array) -> Array:
        return long_dot(self.array, V, 1)

    def rmatmat(self, U: Array) -> Array:
        return inner(self.array, U)

    def cost(self, width: int) -> float:
        return dense_cost(*self.shape, width)

    def column_sums(self, weights: Array | None) -> Array:
        m, n = self.shape
        if weights is not None:
            return long_dot(self.array, weights[:, None].astype(self.dtype), 0)[:, 0]
        if n <= _WIDEST_REDUCED:
            return self.array.sum(0)
        # A product adds term by term. Dealing the rows into several sums keeps each one short.
        dealt = jnp.arange(m)[:, None] % _PARTIAL_SUMS == jnp.arange(_PARTIAL_SUMS)
        return long_dot(self.array, dealt.astype(self.dtype), 0).sum(1)

    def squared_distance(self, row: Array, weights: Array | None, scale: Array) -> Array:
        squares = abs2((self.array - row) * scale)
        # The scale fits the rows that count, so only a row of weight zero can overflow.
        return (squares if weights is None else weights * finite_or_zero(squares.sum(1))).sum()

    def minus(self, row: Array) -> "Dense":
        # A copy: subtracting after each product would lose the digits that the rows share.
        return dataclasses.replace(self, array=self.array - row)
