"""Leading eigenpairs and singular pairs of small real matrices, for all lanes of a batch at once.

A matrix is reduced to two or three diagonals. Bisection finds its values, and twisted
factorisations give their vectors (Parlett and Dhillon). No step depends on the data, so all lanes
keep together. Two vectors are orthogonal only to eps over their gap, and the same at a tie.
Lanes are on the last axis, unless marked.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._reflections import bidiagonalise, reflected, tridiagonalise
from jsvd._sums import inner, narrow_dot
from jsvd._tolerances import tolerances

_Pair = tuple[Array, Array]

#: Vectors that overlap by more may be copies of each other.
_MOST_OVERLAP = 0.5
#: The residual that LAPACK also reaches, in eps times the largest eigenvalue.
_MOST_RESIDUAL = 8


@jax.jit(static_argnums=1)
def rough_eigenpairs(A: Array, count: int) -> _Pair:
    """Return the `count` largest eigenvalues of a semidefinite `A`, and unit vectors for them."""
    unit = sum(jnp.abs(A[i, i]) for i in range(len(A)))
    diagonal, beside, reflectors = tridiagonalise(A / jnp.where(unit > 0, unit, 1))
    bound = diagonal.max(0) + 2 * jnp.abs(beside).max(0)  # Gershgorin's
    values = _bisect(functools.partial(_eigenvalues_above, diagonal, beside), bound, count)
    return values * unit, reflected(_vectors(diagonal, beside, values), reflectors)


@jax.jit(static_argnums=1)
def rough_singular_pairs(A: Array, count: int) -> _Pair:
    """Return the `count` largest singular values, and unit right vectors, with nothing squared.

    Set the entries of a bidiagonal matrix in turn beside a diagonal of zeros. The eigenvectors then
    hold its right and left vectors in turn (Golub and Kahan), and only relative gaps count.
    """
    unit = jnp.abs(A).max((0, 1))
    diagonal, beside, reflectors = bidiagonalise(A.swapaxes(0, 1) / jnp.where(unit > 0, unit, 1))
    beside = jnp.pad(beside, ((0, 1), (0, 0)))
    in_turn = jnp.stack([diagonal, beside], 1).reshape(-1, len(unit))[:-1]
    above = functools.partial(_singular_values_above, diagonal, beside)
    s = _bisect(above, 2 * jnp.abs(in_turn).max(0), count)
    zeros = jnp.zeros((len(in_turn) + 1, 1), A.dtype)
    return s * unit, reflected(_vectors(zeros, in_turn, s)[::2], reflectors)


def polished(V: Array) -> _Pair:
    """Orthonormalise rough vectors, lanes first, and tell in which lanes that worked.

    A Newton-Schulz step squares their overlap, and adds no more to a residual than it already has.
    """
    eps, identity = tolerances(V.dtype).eps, np.eye(V.shape[-1], dtype=V.dtype)

    def step(carry: _Pair) -> _Pair:
        V, defect = carry
        overlap = jax.vmap(inner)(V, V) - identity
        # Enough steps would blow rounding up into a new direction, so a lane fails for good.
        defect = jnp.where(defect <= _MOST_OVERLAP**2, (overlap**2).sum((1, 2)), defect)
        return V - narrow_dot(V, overlap) / 2, defect

    def goes_on(carry: _Pair) -> Array:
        return jnp.any((carry[1] > eps) & (carry[1] <= _MOST_OVERLAP**2))

    V, defect = lax.while_loop(goes_on, step, (V, jnp.full_like(V[:, 0, 0], _MOST_OVERLAP**2)))
    return V, defect <= eps


def are_eigenpairs(A: Array, values: Array, V: Array) -> Array:
    """Tell in which lanes, on the first axis, the residuals are down to rounding."""
    limits, unit = tolerances(A.dtype), jnp.where(values[:, :1] > 0, values[:, :1], 1)
    residuals = (((narrow_dot(A, V) - V * values[:, None]) / unit[:, None]) ** 2).sum(1)
    # The largest pairs come out worst, and may use all that the contract allows for rounding.
    limit = jnp.maximum(_MOST_RESIDUAL * limits.eps, limits.rounding * values / unit)
    return jnp.all(residuals <= limit**2, 1)


def _pivot(before: Array, shifted: Array, beside: Array) -> Array:
    """Return the next pivot in the elimination of `T - x I`."""
    return _off_zero(shifted - beside**2 / before, tolerances(before.dtype).eps ** 2)


def _off_zero(pivot: Array, least: float) -> Array:
    return jnp.where(jnp.abs(pivot) < least, least, pivot)


def _eigenvalues_above(diagonal: Array, beside: Array, x: Array) -> Array:
    """Count the positive pivots of `T - x I`."""

    def step(carry: _Pair, row: _Pair) -> tuple[_Pair, None]:
        pivot = _pivot(carry[0], row[0] - x, row[1])
        return (pivot, carry[1] + (pivot > 0)), None

    rows = diagonal, jnp.pad(beside, ((1, 0), (0, 0)))
    return lax.scan(step, (jnp.ones_like(x), jnp.zeros_like(x)), rows)[0][1]


def _singular_values_above(diagonal: Array, beside: Array, x: Array) -> Array:
    """Count the positive pivots of `B^T B - x^2 I`, in a form that loses no digits (dstqds)."""

    def step(carry: _Pair, row: _Pair) -> tuple[_Pair, None]:
        pivot = _off_zero(row[0] + carry[0], tolerances(x.dtype).eps ** 4)
        return (carry[0] / pivot * row[1] - x**2, carry[1] + (pivot > 0)), None

    return lax.scan(step, (-(x**2), jnp.zeros_like(x)), (diagonal**2, beside**2))[0][1]


def _bisect(above: Callable[[Array], Array], bound: Array, count: int) -> Array:
    """Find the `count` largest values up to `bound`, given how many lie `above` any point.

    The search runs over the bits of a number, so a small value gets as many digits as a large one.
    It spans as many powers of two as the type has bits, and what lies below comes out as zero.
    """
    kind = jnp.finfo(bound.dtype)
    span, whole = kind.bits << kind.nmant, f"int{kind.bits}"

    def as_float(bits: Array) -> Array:
        return lax.bitcast_convert_type(bits, kind.dtype)

    def halve(below: Array, bit: Array) -> tuple[Array, None]:
        return below + bit * (above(as_float(below + bit)) > np.arange(count)[:, None]), None

    top = lax.bitcast_convert_type(jnp.maximum(bound, kind.eps), whole)
    floor, bits = jnp.tile(top + (1 - span), (count, 1)), span >> np.arange(1, span.bit_length())
    below = lax.scan(halve, floor, jnp.asarray(bits, whole))[0]
    return as_float(below) * (below > floor)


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
    is_twist = _is_least(misfit)
    halves = lax.scan(outwards, 0 * ones, (both_ways(is_twist), beside, pivots), reverse=True)[1]
    return halves[:, 0] + halves[::-1, 1] - is_twist


def _is_least(x: Array) -> Array:
    """Mark one smallest entry along the first axis. XLA does not vectorise `argmin`."""

    def step(carry: _Pair, row: _Pair) -> tuple[_Pair, None]:
        return (jnp.minimum(carry[0], row[0]), jnp.where(row[0] < carry[0], row[1], carry[1])), None

    index = jnp.arange(len(x), dtype=x.dtype)
    return index[:, None, None] == lax.scan(step, (x[0], 0 * x[0]), (x, index))[0][1]
