"""The leading eigenpairs of small symmetric matrices, whose last axis counts the lanes of a batch.

Householder reflections make the matrix tridiagonal, bisection finds its eigenvalues, and twisted
factorisations give their vectors (Parlett and Dhillon). No step depends on the data, so all lanes
keep together. Two vectors are orthogonal only to eps over their gap, and the same at a tie.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._across import stored
from jsvd._sums import inner, narrow_dot, sum_of_products
from jsvd._tolerances import tolerances

_Pair = tuple[Array, Array]

#: Up to this order, a second loop would save less than it takes to compile.
_ONE_LOOP = 32
#: Vectors that overlap by more may be copies of each other.
_MOST_OVERLAP = 0.5
#: The residual that LAPACK also reaches, in eps times the largest eigenvalue.
_MOST_RESIDUAL = 8


@jax.jit(static_argnums=1)
def rough_eigenpairs(A: Array, count: int) -> _Pair:
    """Return the `count` largest eigenvalues of a semidefinite `A`, and unit vectors for them."""
    unit = sum(jnp.abs(A[i, i]) for i in range(len(A)))
    unit = jnp.where(unit > 0, unit, 1)
    diagonal, beside, reflectors = _tridiagonalise(A / unit)
    values = _bisect(diagonal, beside, count)

    def reflect(V: Array, v: Array) -> tuple[Array, None]:
        return V - v[:, None] * stored(sum_of_products(V, v)), None

    V = lax.scan(reflect, _vectors(diagonal, beside, values), reflectors, reverse=True)[0]
    return values * unit, V / jnp.sqrt(sum_of_products(V, V))


def polished(A: Array, values: Array, V: Array) -> _Pair:
    """Orthonormalise rough eigenvectors, lanes first, and tell in which lanes they are accurate.

    A Newton-Schulz step squares their overlap, and adds no more to a residual than it already has.
    """
    eps, identity = tolerances(A.dtype).eps, np.eye(V.shape[-1], dtype=A.dtype)

    def step(carry: _Pair) -> _Pair:
        overlap = jax.vmap(inner)(carry[0], carry[0]) - identity
        return carry[0] - narrow_dot(carry[0], overlap) / 2, (overlap**2).sum((1, 2))

    def goes_on(carry: _Pair) -> Array:
        return jnp.any((carry[1] > eps) & (carry[1] <= _MOST_OVERLAP**2))

    V, defect = lax.while_loop(goes_on, step, (V, jnp.full_like(values[:, 0], _MOST_OVERLAP**2)))
    unit = jnp.where(values[:, :1, None] > 0, values[:, :1, None], 1)
    residuals = (((narrow_dot(A, V) - V * values[:, None]) / unit) ** 2).sum(1)
    # The largest pairs come out worst, and may use all that the contract allows for rounding.
    limit = jnp.maximum(_MOST_RESIDUAL * eps, tolerances(A.dtype).rounding * values / unit[:, 0])
    return V, (defect <= eps) & jnp.all(residuals <= limit**2, 1)


def _tridiagonalise(A: Array) -> tuple[Array, Array, Array]:
    """Return the diagonal, the entries beside it, and the `v` of each reflection `I - v v^T`."""
    if len(A) == 1:
        return A[0], A[0, :0], A[:0]
    index, least = np.arange(len(A))[:, None], tolerances(A.dtype).eps ** 4

    def step(A: Array, j: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        row = stored(lax.dynamic_index_in_dim(A, j, keepdims=False))  # so `A` can change in place
        x, (diagonal, head) = jnp.where(index > j, row, 0), lax.dynamic_slice_in_dim(row, j, 2)
        beside = -jnp.copysign(jnp.sqrt(sum_of_products(x, x)), head)
        size = beside * (beside - head)
        v = stored((x - beside * (index == j + 1)) * jnp.where(size > least, lax.rsqrt(size), 0))
        Av = stored(sum_of_products(A, v))
        w = stored(Av - stored(sum_of_products(Av, v)) / 2 * v)
        return A - v[:, None] * w - w[:, None] * v, (diagonal, beside, v)

    # A loop has one shape, so a large matrix goes on in a new one when it is half done.
    done = len(A) // 2 if len(A) > _ONE_LOOP else len(A) - 1
    A, first = lax.scan(step, A, jnp.arange(done))
    diagonal, beside, v = _tridiagonalise(A[done:, done:])
    rest = diagonal, beside, jnp.pad(v, ((0, 0), (done, 0), (0, 0)))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), first, rest)


def _pivot(before: Array, shifted: Array, beside: Array) -> Array:
    """Return the next pivot in the elimination of `T - x I`, kept away from zero."""
    pivot, least = shifted - beside**2 / before, tolerances(before.dtype).eps ** 2
    return jnp.where(jnp.abs(pivot) < least, least, pivot)


def _bisect(diagonal: Array, beside: Array, count: int) -> Array:
    """Find the largest eigenvalues. As many lie above `x` as `T - x I` has positive pivots."""
    rows = diagonal, jnp.pad(beside, ((1, 0), (0, 0)))

    def halve(_: Array, interval: _Pair) -> _Pair:
        x, radius = interval

        def step(carry: _Pair, row: _Pair) -> tuple[_Pair, None]:
            pivot = _pivot(carry[0], row[0] - x, row[1])
            return (pivot, carry[1] + (pivot > 0)), None

        above = lax.scan(step, (jnp.ones_like(x), jnp.zeros_like(x)), rows)[0][1]
        return x + jnp.where(above > np.arange(count)[:, None], radius, -radius) / 2, radius / 2

    radius = diagonal.max(0) / 2 + jnp.abs(beside).max(0)
    start = jnp.tile(radius, (count, 1)), radius
    return lax.fori_loop(0, jnp.finfo(radius.dtype).nmant + 3, halve, start)[0]


def _vectors(diagonal: Array, beside: Array, values: Array) -> Array:
    """Eliminate from both ends, and solve outwards from the row where the two agree best."""

    def both_ways(x: Array) -> Array:
        return jnp.stack([x, x[::-1]], 1)

    def inwards(before: Array, row: _Pair) -> _Pair:
        pivot = _pivot(before, row[0] - values, row[1])
        return pivot, pivot

    def outwards(before: Array, row: tuple[Array, Array, Array]) -> _Pair:
        is_twist, beside, pivot = row
        entry = jnp.where(is_twist, 1, -before * beside / pivot)
        return entry, entry

    ones = jnp.ones_like(values, shape=(2, *values.shape))
    beside = jnp.pad(both_ways(beside), ((0, 1), (0, 0), (0, 0)))[:, :, None]
    pivots = lax.scan(inwards, ones, (both_ways(diagonal)[:, :, None], jnp.roll(beside, 1, 0)))[1]
    misfit = jnp.abs(pivots[:, 0] + pivots[::-1, 1] - (diagonal[:, None] - values))
    index = np.arange(len(misfit), dtype=misfit.dtype)[:, None, None]
    is_twist = index == jnp.where(misfit == misfit.min(0), index, 0).max(0)  # faster than `argmin`
    halves = lax.scan(outwards, 0 * ones, (both_ways(is_twist), beside, pivots), reverse=True)[1]
    return halves[:, 0] + halves[::-1, 1] - is_twist
