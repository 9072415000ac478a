"""What every kind of input matrix provides, and the two ways of combining them."""

import abc
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsvd._linalg import norm
from jsvd._pytree import pytree
from jsvd._sums import dot, long_dot


class Matrix(abc.ABC):
    """An (m, n) linear map. Its floating-point leaves are what gradients reach."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """The row and column counts."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype[Any]:
        """The computing type."""

    @abc.abstractmethod
    def matmat(self, V: Array) -> Array:
        """Return `X @ V`."""

    @abc.abstractmethod
    def rmatmat(self, U: Array) -> Array:
        """Return `X^H @ U`."""

    @abc.abstractmethod
    def cost(self, width: int) -> float:
        """Estimate the seconds for one product each way, with `width` columns."""

    def minus(self, row: Array) -> "Matrix":
        """Subtract `row` from every row."""
        return Centred(self, row)

    def astype(self, dtype: np.dtype[Any]) -> Self:
        """Convert the stored values. Inside the compiled program it can share a centring copy."""
        return self

    @property
    def split(self) -> tuple[bool, bool]:
        """Whether the rows and the columns may be split over devices."""
        return False, False

    @property
    def spec(self) -> tuple[Any, ...]:
        """The explicit mesh axes that split the rows and the columns."""
        return None, None

    def subtracted(self) -> Array | None:
        """Return the norm of a row that products subtract afterwards; it sets their rounding."""
        return None


class Table(Matrix):
    """A matrix with stored entries, and so with column statistics."""

    @abc.abstractmethod
    def column_sums(self, weights: Array | None) -> Array:
        """Return the weighted sum of the rows."""

    @abc.abstractmethod
    def squared_distance(self, row: Array, weights: Array | None, scale: Array) -> Array:
        """Return the weighted sum over the rows `x` of `|scale * (x - row)|^2`."""


@pytree
class Centred(Matrix):
    """`X - mean`, never formed, so that a sparse `X` stays sparse."""

    X: Matrix
    mean: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.X.dtype

    def matmat(self, V: Array) -> Array:
        return self.X.matmat(V) - long_dot(self.mean[:, None], V, 0)

    def rmatmat(self, U: Array) -> Array:
        return self.X.rmatmat(U) - dot(self.mean.conj()[:, None], U.sum(0, keepdims=True))

    def cost(self, width: int) -> float:
        return self.X.cost(width)

    def minus(self, row: Array) -> "Centred":
        return Centred(self.X, self.mean + row)

    def subtracted(self) -> Array:
        return norm(self.mean)


@pytree
class Stacked(Matrix):
    """The rows of `top` above those of `bottom`."""

    top: Matrix
    bottom: Matrix

    @property
    def shape(self) -> tuple[int, int]:
        return self.top.shape[0] + self.bottom.shape[0], self.top.shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.bottom.dtype

    def matmat(self, V: Array) -> Array:
        return jnp.concatenate([self.top.matmat(V), self.bottom.matmat(V)])

    def rmatmat(self, U: Array) -> Array:
        upper, lower = jnp.split(U, [self.top.shape[0]])
        return self.top.rmatmat(upper) + self.bottom.rmatmat(lower)

    def cost(self, width: int) -> float:
        return self.top.cost(width) + self.bottom.cost(width)

    def subtracted(self) -> Array | None:
        return self.bottom.subtracted()
