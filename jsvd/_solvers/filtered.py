"""Subspace iteration with Chebyshev filters: the method for batches of medium matrices.

It takes more products than Lanczos, but they are wide, and it seldom needs an `eigh`. It relies on
a gap between the k-th value and the last of its block, and gives up where there is none.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jsvd._batching import over_lanes
from jsvd._linalg import USUAL_LOSS, abs2, largest, orthonormalise, project_out
from jsvd._random import fold, noise
from jsvd._solvers.direct import measured_residuals
from jsvd._solvers.graded import graded_noise
from jsvd._solvers.ritz import Goal, Ritz, eigensolver_noise, rayleigh_ritz
from jsvd._staging import staged
from jsvd._sums import adjoint, dot, inner
from jsvd._tolerances import tolerances

#: The least relative gap between squared values. A narrower cluster could hide a larger value.
_LEAST_GAP = 0.01
#: Past this many products, another method is likely to be faster.
_MOST_PRODUCTS = 120
_MOST_DEGREE = 8
#: Filters applied between two checks.
_MOST_FILTERS = 4

_Map = Callable[[Array], Array]


class _Block(NamedTuple):
    Q: Array  # (n, p), the locked vectors and then the active ones
    W: Array  # (n, p), `A Q` outside the locked vectors
    wanted: Array  # the logarithm of the factor by which the error has yet to fall
    products: Array


class _Search(NamedTuple):
    block: _Block
    ritz: Ritz  # without its vectors
    settled: Array
    hopeful: Array


def filtered(
    apply: _Map, ritz: Ritz, goal: Goal, hopeful: Array, seed: Array, entry_noise: Array | None
) -> tuple[Ritz, Array, Array]:
    """Find the leading eigenpairs of `apply` outside the locked vectors of `ritz`, if `hopeful`.

    If `apply` multiplies by a stored Gram matrix, `entry_noise` is the rounding of that.

    Returns:
        The pairs, whether they have settled, and the number of products taken.
    """
    locked, active, deflate = ritz.locked_vectors.T, ritz.active, over_lanes(ritz.locked > 0)
    limits, ritz = tolerances(locked.dtype), ritz._replace(vectors=ritz.vectors[:0])

    def product(V: Array) -> Array:
        return lax.cond(deflate, lambda W: project_out(locked, W * active), lambda W: W, apply(V))

    def one_filter(carry: tuple[_Block, Array]) -> tuple[_Block, Array]:
        block, filters = carry
        edge, degree, gain = _design(block, goal.k - 1 + goal.sharp)
        Y = jnp.where(active, _chebyshev(product, block, edge, degree), locked)
        wanted = block.wanted - gain
        filters = over_lanes(jnp.where(wanted > 0, filters - 1, 0))
        loss = jnp.where(filters > 0, 0.01 / limits.eps, USUAL_LOSS)
        Q = orthonormalise(Y, fold(seed, block.products), loss=loss)
        return _Block(Q, product(Q), wanted, block.products + degree), filters

    def extend(search: _Search) -> _Search:
        block = search.block._replace(wanted=search.block.wanted * _goes_on(search))
        Q, W, _, products = lax.while_loop(
            lambda carry: carry[1] > 0, one_filter, (block, jnp.int32(_MOST_FILTERS))
        )[0]
        T = jnp.where(active & active[:, None], inner(Q, W), 0)
        values, rows = rayleigh_ritz(T, len(T), ritz.locked)
        S = rows.T
        error = jnp.sqrt(abs2(dot(W - dot(Q, T), S)).sum(0))
        # No filter removes the rounding of the product itself.
        rounding = 2 * limits.eps * jnp.sqrt(values * ritz.top(values))
        noise = _noise(T, values, rows, ritz, goal, entry_noise)
        pairs = ritz.with_active(values, jnp.where(error < rounding, 0, error - rounding), noise)
        verdict = goal.judge(pairs)

        last, lowest = pairs.values[goal.k - 1], pairs.values[-1]
        zero = pairs.noise[-1] + limits.rounding**2 * pairs.values[0]
        crowded = (last < (1 + _LEAST_GAP) * lowest) & (last > zero)
        wanted = jnp.log(2 * largest(verdict.shortfall))
        hopeful = ~crowded & (products < _MOST_PRODUCTS) & jnp.isfinite(wanted)
        block = _Block(dot(Q, S), dot(W, S), wanted, products)
        return _Search(block, pairs, verdict.settled, hopeful)

    # With no vectors yet, the first filter just passes on this product.
    W = product(noise(fold(seed, -1), locked.shape, locked.dtype))
    wanted = -jnp.log(jnp.maximum(goal.tol * (0.03 if goal.sharp else 1), limits.eps))
    start = _Search(_Block(0 * W, W, wanted, jnp.int32(1)), ritz, jnp.bool_(False), hopeful)
    block, pairs, settled, hopeful = lax.while_loop(_goes_on, extend, start)
    vectors = jnp.where(active, block.Q, locked).T
    return pairs._replace(vectors=vectors), settled & hopeful, block.products


@staged()
def _noise(
    T: Array, values: Array, rows: Array, ritz: Ritz, goal: Goal, entry_noise: Array | None
) -> Array:
    """Measure the noise of eigenpairs. On a nearly diagonal `T` it is often far below its bound."""
    top, s = ritz.top(values), jnp.sqrt(values)
    s1, usual = ritz.largest(top), eigensolver_noise(top)
    G = dot(rows.conj(), dot((T + adjoint(T)) / 2, rows.T))
    measured = s * measured_residuals(G, s, jnp.sqrt(usual))
    noise = graded_noise(T, rows, values, measured, goal, s1, entry_noise)
    # The filters' edge stays above eps times `top`, so a value below that may have been lost.
    return jnp.where(values > usual, jnp.minimum(noise, usual), usual)


def _goes_on(search: _Search) -> Array:
    return ~search.settled & search.hopeful


def _design(block: _Block, target: int) -> tuple[Array, Array, Array]:
    """Return the next filter's edge and degree, and the logarithm of its gain on column `target`.

    The columns' Rayleigh quotients stand in for the eigenvalues.
    """
    eps, quotients = tolerances(block.Q.dtype).eps, (block.Q.conj() * block.W).real.sum(0)
    top = quotients.max()
    edge = jnp.where(top > eps**4, jnp.maximum(quotients[-1], eps * top), 1)
    # Each degree multiplies a vector by about exp(rate).
    fastest, rate = jnp.arccosh(jnp.maximum(2 * jnp.stack([top, quotients[target]]) / edge - 1, 1))
    # The largest value must not swamp the others before they are orthonormalised.
    safe = jnp.where(top > eps**4, -jnp.log(eps) // fastest, 1)
    needed = jnp.ceil((block.wanted + jnp.log(2)) / rate)
    degree = jnp.minimum(needed, safe)
    degree = jnp.where((block.wanted > 0) & (degree > 1), jnp.minimum(degree, _MOST_DEGREE), 1)
    return edge, degree.astype(jnp.int32), jnp.log(jnp.cosh(degree * rate))


def _chebyshev(product: _Map, block: _Block, edge: Array, degree: Array) -> Array:
    """Return `T(2 A / edge - 1) Q`, for the Chebyshev polynomial `T`. It damps 0 to `edge`."""

    def step(i: Array, terms: tuple[Array, Array]) -> tuple[Array, Array]:
        before, last = terms
        return last, jnp.where(i < degree, product(last) * (4 / edge) - 2 * last - before, last)

    first = block.W * (2 / edge) - block.Q
    return lax.fori_loop(1, over_lanes(degree), step, (block.Q, first))[1]
