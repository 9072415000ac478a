"""Householder reductions of small real matrices, whose last axis counts the lanes of a batch.

Each returns the diagonal, the entries beside it, and the `v` of every reflection `I - v v^T`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._across import stored
from jsvd._sums import sum_of_products
from jsvd._tolerances import tolerances

_Reduced = tuple[Array, Array, Array]

#: Up to this order, a second loop would save less than it takes to compile.
_ONE_LOOP = 32
#: LLVM leaves a sum of more than about 125 products unvectorised.
_MOST_TERMS = 120


def tridiagonalise(A: Array) -> _Reduced:
    """Reduce a symmetric `A` from both sides."""

    def step(A: Array, j: Array) -> tuple[Array, _Reduced]:
        row = stored(_entry(A, j))  # so that `A` can change in place
        beside, v = _reflection(row, j)
        Av = _combined(_second_axis(A), v)
        w = stored(Av - _combined(Av, v) / 2 * v)
        return A - v[:, None] * w - w[:, None] * v, (_entry(row, j), beside, v)

    return _reduce(A, step, rest=lambda A, j: A[j:, j:], last=lambda row: row[0])


def bidiagonalise(columns: Array) -> _Reduced:
    """Reduce a matrix to `U B V^T`, by reflections from the right and Gram-Schmidt from the left.

    `U` loses orthogonality and is dropped. `B` and `V` are backward stable all the same (Barlow,
    Bosner and Drmac), so small singular values are as accurate as from LAPACK.
    """

    def step(A: Array, j: Array) -> tuple[Array, _Reduced]:
        column = stored(_entry(A, j))
        diagonal = _length(column)
        u = stored(column * jnp.where(diagonal > tolerances(A.dtype).eps ** 2, 1 / diagonal, 0))
        beside, v = _reflection(_combined(_second_axis(A), u), j)
        along_u = beside * (np.arange(len(A))[:, None] == j + 1)
        A = A - v[:, None] * _combined(A, v) - along_u[:, None] * u
        return A, (diagonal, beside, v)

    return _reduce(columns, step, rest=lambda A, j: A[j:], last=_length)


def reflected(V: Array, reflectors: Array) -> Array:
    """Turn vectors of the reduced matrix into unit vectors of the original one."""

    def reflect(V: Array, v: Array) -> tuple[Array, None]:
        return V - v[:, None] * _combined(V, v), None

    V = lax.scan(reflect, V, reflectors, reverse=True)[0]
    return V / _length(V)


def _reduce(
    A: Array,
    step: Callable[[Array, Array], tuple[Array, _Reduced]],
    rest: Callable[[Array, int], Array],
    last: Callable[[Array], Array],
) -> _Reduced:
    """Run all steps. `rest` cuts off what is done, and `last` gives the last diagonal entry."""
    if len(A) == 1:
        return last(A[0])[None], A[:0, 0], A[:0, :1]
    # A loop has one shape, so a large matrix goes on in a new one when it is half done.
    done = len(A) // 2 if len(A) > _ONE_LOOP else len(A) - 1
    A, first = lax.scan(step, A, jnp.arange(done))
    diagonal, beside, v = _reduce(rest(A, done), step, rest, last)
    second = diagonal, beside, jnp.pad(v, ((0, 0), (done, 0), (0, 0)))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), first, second)


def _reflection(x: Array, j: Array) -> tuple[Array, Array]:
    """Gather the part of `x` past entry `j` into the next entry. Return that entry, and `v`."""
    index, least = np.arange(len(x))[:, None], tolerances(x.dtype).eps ** 4
    x, head = jnp.where(index > j, x, 0), _entry(x, j + 1)
    beside = -jnp.copysign(_length(x), head)
    size = beside * (beside - head)
    v = (x - beside * (index == j + 1)) * jnp.where(size > least, lax.rsqrt(size), 0)
    return beside, stored(v)


def _combined(P: Array | list[Array], x: Array) -> Array:
    """Return the sum of `P * x` over the first axis, computed once."""
    parts = (slice(i, i + _MOST_TERMS) for i in range(0, len(x), _MOST_TERMS))
    first, *rest = (stored(sum_of_products(P[part], x[part])) for part in parts)
    return sum(rest, first)


def _second_axis(A: Array) -> list[Array]:
    return [A[:, i] for i in range(A.shape[1])]


def _length(x: Array) -> Array:
    return jnp.sqrt(sum_of_products(x, x))


def _entry(x: Array, j: Array) -> Array:
    return lax.dynamic_index_in_dim(x, j, keepdims=False, allow_negative_indices=False)
