"""The derivative's one linear solve: how each right vector moves out of the kept subspace."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jsvd._linalg import divide, project_out
from jsvd._operators.operator import Operator
from jsvd._solvers.conjugate import conjugate_gradients
from jsvd._solvers.solution import Solution
from jsvd._sums import adjoint, dot, inner
from jsvd._tangents import transposable
from jsvd._tolerances import is_double, tolerances

_Map = Callable[[Array], Array]

#: If the last spare value lies nearer than this to a kept one, its solve goes on for longer.
_NEAR = 5e-3


def solve_outside(
    op: Operator, M: Array, V: Array, right: Array, solution: Solution, tie: Array, steps: Any
) -> Array:
    """Solve `Y M^H M - P X^H X P Y = right`, where `P` projects out `V`, in at most `steps` steps.

    A column whose value is tied with the first discarded one has no solution, and stays zero.
    """
    # Under `shard_map`, JAX wants all that a solve reads to vary over the devices if any of it
    # does. Every device holds the same vectors, so taking their mean only changes the type back.
    rows = op.rows
    op, M, V, right, solution, tie, steps = rows.copies((op, M, V, right, solution, tie, steps))

    def on_copies(f: _Map) -> _Map:
        return lambda Y: f(rows.copies(rows.mean_of_copies(Y)))

    def system(Y: Array) -> Array:
        return dot(Y, dot(adjoint(M), M)) - project_out(V, op.gram(project_out(V, Y)))

    solve = on_copies(_solver(system, solution, tie, steps))
    Y = lax.custom_linear_solve(
        on_copies(transposable(system)),
        right,
        solve=lambda _, B: solve(B),
        transpose_solve=lambda _, B: solve(B.conj()).conj(),
    )
    return rows.mean_of_copies(Y)


def _solver(system: _Map, solution: Solution, tie: Array, max_steps: Array | None) -> _Map:
    """Return the inverse of `system`, whose column i is `(s_i^2 - X_r^H X_r) y_i`."""
    k = len(solution.residuals)
    s, spare, W = solution.s[:k], solution.s[k:, None], solution.V[:, k:]
    excess, spare_excess = solution.excess[:k], solution.excess[k:, None]
    free = s - spare[0] > tie

    # The exact inverse on the spare vectors, and 1 / s_i^2 on the rest.
    plain = divide(1, s**2, free)
    squares = lax.optimization_barrier((s**2, spare**2))  # rounded, as `excess` assumes
    correction = divide(1, (squares[0] - squares[1]) + (excess - spare_excess), free) - plain

    def precondition(R: Array) -> Array:
        return R * plain + dot(W, correction * inner(W, R))

    def exact(Y: Array) -> Array:
        return system(Y) + Y * excess

    def corrected(B: Array) -> Array:
        Y = precondition(B)
        return Y + precondition(B - exact(Y))

    if len(solution.s) < len(W):
        # A direction just past the spare ones weighs far more in the solution than in the energy.
        distance = divide(s - spare[-1], s, free)
        share = tolerances(W.dtype).residual ** 2 * jnp.minimum(1, distance / _NEAR)
        return lambda B: conjugate_gradients(exact, precondition, B, share, s * tie, max_steps)
    # With the whole spectrum in hand, the solve is a division. In single precision the spare pairs
    # are off by up to a thousandth of the gap, which one correction removes.
    return precondition if is_double(W.dtype) else corrected
