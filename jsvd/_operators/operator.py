"""The operator that solvers and derivatives work on: a matrix scaled, weighted and oriented."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._batching import over_lanes
from jsvd._linalg import largest, project_out
from jsvd._operators.chunks import by_panels
from jsvd._operators.dense import Dense
from jsvd._operators.matrix import Matrix
from jsvd._pytree import pytree, static
from jsvd._random import noise
from jsvd._sums import adjoint, dot, inner, sum_over_slabs
from jsvd._tolerances import unit_scale

_T = TypeVar("_T")

#: The entries in a slab that stays in cache, and the bounds on its length.
_GRAM_SLAB, _SHORTEST_SLAB, _LONGEST_SLAB = 2**19, 2**10, 2**12
_GRAM_STRIP = 96


class Normal(Protocol):
    """What the iterative solvers need: the (n, n) matrix `X^H X`."""

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of `X`."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The computing type."""

    @property
    def has_entries(self) -> bool:
        """Whether `gram_matrix` reads the entries, or else takes products."""

    def gram(self, V: Array) -> Array:
        """Return `X^H X V`."""

    def projected(self, V: Array) -> Array:
        """Return `(X V)^H (X V)`, whose small entries are more accurate than by way of `gram`."""

    def gram_matrix(self, basis: Array) -> Array:
        """Return `Y^H Y`, where `Y` is `X` with the columns of `basis` projected out of its rows.

        The columns are orthonormal, or zero at the end.
        """

    def offset(self) -> Array:
        """Return the norm of the part of the data that products cancel, or 0."""


@pytree
class Rows:
    """How rows count in a sum: by weight, and across the devices of `axis_name`.

    The weights enter as an inner product on the space of columns. Scaling rows by their square
    roots would give the same decomposition, but no derivative at weight zero.
    """

    weights: Array | None = None
    axis_name: Hashable | None = static(default=None)

    def weigh(self, U: Array) -> Array:
        """Multiply each row of `U` by its weight."""
        return U if self.weights is None else self.weights[:, None] * U

    def root(self, U: Array) -> Array:
        """Multiply each row of `U` by the square root of its weight. Only a solver may."""
        return U if self.weights is None else jnp.sqrt(self.weights)[:, None] * U

    def across_devices(self, x: Array) -> Array:
        """Add up the devices' partial sums."""
        return x if self.axis_name is None else lax.psum(x, self.axis_name)

    def copies(self, tree: _T) -> _T:
        """Give each device its own copy of every shared array in `tree`."""
        if self.axis_name is None:
            return tree
        index = lax.axis_index(self.axis_name)
        return jax.tree.map(lambda x: x * jnp.ones_like(index, jnp.result_type(x)), tree)

    def mean_of_copies(self, x: Array) -> Array:
        """Undo `copies`."""
        return x if self.axis_name is None else lax.pmean(x, self.axis_name)

    def inner(self, A: Array, B: Array) -> Array:
        """Return `A^H W B`."""
        return self.across_devices(inner(A, self.weigh(B)))

    def total(self, m: int, dtype: np.dtype[Any]) -> Array:
        """Return the total weight of `m` rows on each device."""
        if self.weights is None:
            return jnp.asarray(m * self.devices, np.finfo(dtype).dtype)
        return self.across_devices(self.weights.sum())

    @property
    def devices(self) -> int:
        """The number of devices that hold rows."""
        return 1 if self.axis_name is None else lax.axis_size(self.axis_name)


@pytree
class Operator:
    """`scale * X`, or its adjoint if `flipped`, so that the solvers' basis is on the short side.

    The scale is a power of two that brings the norm near one, so squares neither overflow nor
    underflow. It is NaN if `X` is not finite.
    """

    matrix: Matrix
    rows: Rows
    scale: Array
    flipped: bool = static()

    @classmethod
    def of(cls, matrix: Matrix, rows: Rows) -> "Operator":
        """Scale and orient `matrix`."""
        matrix, (m, n) = matrix.astype(matrix.dtype), matrix.shape
        plain = rows.weights is None and rows.axis_name is None
        return cls(matrix, rows, unit_scale(magnitude(matrix, rows)), flipped=plain and m < n)

    def turned(self) -> "Operator":
        """Return the adjoint of `sqrt(W) X`, which has the same values and no derivative."""
        return dataclasses.replace(self, flipped=True)

    @property
    def shape(self) -> tuple[int, int]:
        m, n = self.matrix.shape
        return (n, m) if self.flipped else (m, n)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.matrix.dtype

    @property
    def split(self) -> tuple[bool, bool]:
        """Whether the rows and the columns may be split over devices."""
        rows, columns = self.matrix.split
        return (columns, rows) if self.flipped else (rows, columns)

    def matmat(self, V: Array) -> Array:
        """Return `X V`."""
        V = V * self.scale
        return self.matrix.rmatmat(self.rows.root(V)) if self.flipped else self.matrix.matmat(V)

    def rmatmat(self, U: Array) -> Array:
        """Return `X^H W U`."""
        # Terms of a product with a tiny matrix would underflow, so some of the scale comes first.
        early = jnp.clip(self.scale * 2.0**-60, 1, 2.0**40)
        if self.flipped:
            product = self.rows.root(self.matrix.matmat(U * early))
        else:
            product = self.rows.across_devices(self.matrix.rmatmat(self.rows.weigh(U) * early))
        return product * (self.scale / early)

    def inner(self, A: Array, B: Array) -> Array:
        """Return the inner products of left vectors."""
        return inner(A, B) if self.flipped else self.rows.inner(A, B)

    def gram(self, V: Array) -> Array:
        return self.rmatmat(self.matmat(V))

    def projected(self, V: Array) -> Array:
        Z = self.matmat(V)
        return self.inner(Z, Z)

    def offset(self) -> Array:
        count = self.rows.total(self.matrix.shape[0], self.dtype)
        row = self.matrix.subtracted()
        return jnp.zeros_like(count) if row is None else row * self.scale * jnp.sqrt(count)

    @property
    def has_entries(self) -> bool:
        """Whether the entries can be read without moving them between devices."""
        return isinstance(self.matrix, Dense) and not self.split[1]

    def entries(self) -> Array:
        """Return the dense matrix `sqrt(W) X`, for a small `X` that `has_entries`."""
        Y = self._scaled(*self._stored())
        return adjoint(Y) if self.flipped else Y

    def gram_matrix(self, basis: Array) -> Array:
        if not self.has_entries:
            rest = jnp.eye(len(basis), dtype=self.dtype) - dot(basis, adjoint(basis))
            return project_out(basis, by_panels(self.gram, rest))
        n, stored = len(basis), self._stored()
        # Along rows a longer slab is no faster, and less accurate.
        slab = max(_SHORTEST_SLAB, 0 if self.flipped else min(_GRAM_SLAB // n, _LONGEST_SLAB))
        axes = [int(self.flipped)] * len(stored)

        def summed(basis: Array | None) -> Array:
            of_slab = functools.partial(self._gram_blocks, basis)
            return _hermitian(sum_over_slabs(of_slab, stored, axes, slab), n)

        # The choice lies outside the loop, so that one copy both cuts and scales each strip.
        deflate = over_lanes(jnp.any(basis[:, 0] != 0))
        return self.rows.across_devices(
            lax.cond(deflate, lambda: summed(basis), lambda: summed(None))
        )

    def _gram_blocks(self, basis: Array | None, *slab: Array) -> list[Array]:
        """Return a slab's share of the blocks on and above the diagonal, outside any `basis`.

        XLA has no symmetric product, which would save the other blocks.
        """
        Y = self._scaled(*slab)
        if basis is not None:
            Y = project_out(basis, Y) if self.flipped else Y - dot(dot(Y, basis), adjoint(basis))
        pairs = itertools.combinations_with_replacement(_strips(Y, 0 if self.flipped else 1), 2)
        return [dot(A, adjoint(B)) if self.flipped else inner(A, B) for A, B in pairs]

    def _stored(self) -> tuple[Array, ...]:
        """Return the arrays that run along the rows of the operator."""
        assert isinstance(self.matrix, Dense)
        array, weights = self.matrix.array, self.rows.weights
        return (array,) if weights is None or self.flipped else (array, weights)

    def _scaled(self, array: Array, weights: Array | None = None) -> Array:
        return (self.rows if weights is None else Rows(weights)).root(array) * self.scale


def magnitude(matrix: Matrix, rows: Rows) -> Array:
    """Estimate the norm of the longest row; infinite unless every entry is finite.

    One product with a vector that has no zeros gives both facts, for every kind of matrix.
    """
    matrix, rows = lax.stop_gradient((matrix, rows))
    n = matrix.shape[1]
    sizes = jnp.abs(matrix.matmat(noise(0, (n, 1), matrix.dtype) * n**0.5))[:, 0]
    if rows.weights is not None:
        sizes = sizes * jnp.sqrt(rows.weights)
    return rows.across_devices(largest(sizes))


def gram_cost(m: int, n: int) -> float:
    """Estimate the seconds that `gram_matrix` takes on a dense matrix."""
    return m * n * (5e-10 + 6.5e-12 * n * (1 + 1 / _strip_count(n)))


def _strip_count(n: int) -> int:
    return min(4, max(1, n // _GRAM_STRIP))


def _strips(Y: Array, axis: int) -> list[Array]:
    count = _strip_count(n := Y.shape[axis])
    return jnp.split(Y, [n * i // count // 8 * 8 for i in range(1, count)], axis)


def _hermitian(blocks: list[Array], n: int) -> Array:
    """Assemble an (n, n) Hermitian matrix from its upper blocks, which are listed by rows."""
    strips = range(_strip_count(n))
    upper = dict(zip(itertools.combinations_with_replacement(strips, 2), blocks, strict=True))
    return jnp.block(
        [[upper[i, j] if i <= j else adjoint(upper[j, i]) for j in strips] for i in strips]
    )
