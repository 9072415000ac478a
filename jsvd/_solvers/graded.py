"""Ritz pairs of a steep spectrum, as accurate as if nothing had been squared.

An eigensolver rounds by eps `s_1^2`, which swamps the small values. But the entries of
`T = Q^H X^H X Q` are better than that. The basis takes up the large directions first, so row i of
`T` is off by only eps `s_1 sqrt(T_ii)`. A Cholesky factor `T = R^H R` keeps that accuracy, and an
SVD of `R` rounds by eps `s_1`, as one of `X` would.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._batching import over_lanes
from jsvd._factorise import cholesky, right_svd
from jsvd._linalg import abs2
from jsvd._solvers.direct import measured_residuals
from jsvd._solvers.ritz import Goal, Ritz, above, active_part, eigensolver_noise, in_place
from jsvd._staging import staged
from jsvd._sums import dot, inner
from jsvd._tolerances import tolerances

#: Row i of `T` is off by this many eps times `s_1 sqrt(T_ii)`.
_ROW_NOISE = 4


@staged()
def regraded(
    T: Array,
    filled: Array,
    ritz: Ritz,
    goal: Goal,
    values: Array,
    S: Array,
    allowed: Array,
    entry_noise: Array | None,
) -> tuple[Array, Array, Array]:
    """Improve the `values` and `S` from `rayleigh_ritz`, if `allowed` and if `goal` needs it.

    The third result is the noise of the improved pairs, or else infinite.
    """
    count, top = len(values), ritz.top(values)
    s1, shift = ritz.largest(top), eigensolver_noise(top)
    steep = allowed & goal.is_steep(ritz, values)
    unchanged = values, S, jnp.full_like(values, jnp.inf)

    def by_svd() -> tuple[Array, ...]:
        A, is_locked, is_empty = active_part(T, ritz.locked, filled)
        # The shift moves no vector, and makes `T` definite unless it is mostly rounding.
        shifts = jnp.where(is_locked, above(top, len(T)), shift)
        R = cholesky(A + np.eye(len(T), dtype=bool) * shifts) * ~is_empty
        roots, V = right_svd(R, len(T))
        squares = jnp.maximum(roots[:count] ** 2 - shift, 0)
        rows = in_place(V.T[:count], ritz.locked)

        Z, floor = dot(R, V), jnp.sqrt(shift)
        residuals = measured_residuals(inner(Z, Z[:, :count]), roots, floor)
        noise = graded_noise(T, rows, squares, roots[:count] * residuals, goal, s1, entry_noise)
        usable, improved = steep & jnp.isfinite(R[0, 0]), (squares, rows, noise)
        return tuple(jnp.where(usable, *pair) for pair in zip(improved, unchanged, strict=True))

    result: tuple[Array, Array, Array] = lax.cond(over_lanes(steep), by_svd, lambda: unchanged)
    return result


def graded_noise(
    T: Array,
    rows: Array,
    values: Array,
    measured: Array,
    goal: Goal,
    s1: Array,
    entry_noise: Array | None,
) -> Array:
    """Bound the noise of eigenpairs of `T`, to which the eigensolver has added `measured`.

    If `T` comes from a stored Gram matrix, `entry_noise` is the rounding of that.
    """
    rounding = tolerances(T.dtype).eps * jnp.maximum(s1, goal.offset)
    # A pair bears the rounding of the rows that it lies in, however small its own value.
    size = jnp.sqrt(dot(abs2(rows), jnp.abs(jnp.diagonal(T))))
    noise = jnp.maximum(measured, _ROW_NOISE * rounding * size)
    if entry_noise is not None:
        noise = jnp.maximum(noise, entry_noise)
    if not goal.sharp:
        return noise
    # A derivative divides the rounding by the gap. Further rounds would leave less of it.
    gap = jnp.sqrt(values[goal.k - 1]) - jnp.sqrt(values[goal.k])
    return jnp.where(goal.tol * gap > rounding, noise, jnp.inf)
