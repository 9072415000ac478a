"""Solvers for the leading singular triplets of an operator. They are never differentiated."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._batching import lane_by_lane
from jsvd._linalg import divide, finite_or_zero, orthonormalise
from jsvd._operators.operator import Normal, Operator
from jsvd._options import Settings
from jsvd._random import fold, seed_of
from jsvd._solvers import choose
from jsvd._solvers.direct import direct
from jsvd._solvers.refine import refine
from jsvd._solvers.ritz import Goal
from jsvd._solvers.rounds import in_rounds
from jsvd._solvers.solution import Solution
from jsvd._tolerances import tolerances


def solve(op: Operator, settings: Settings, sharp: bool) -> tuple[Solution, Array]:
    """Return the solution, with its left vectors, and `X V`. On failure they are NaN."""
    run = functools.partial(_solve, sharp=sharp)
    # A loop over lanes would cut them off from a sum over a `vmap` axis.
    return (lane_by_lane(run) if op.rows.axis_name is None else run)(op, settings)


def tie_width(op: Operator, s: Array) -> Array:
    """Return the distance up to which two of the singular values `s` are tied."""
    return tolerances(op.dtype).tie * jnp.maximum(s[0], op.offset())


def goal_of(op: Normal, scale: Array, settings: Settings, sharp: bool) -> Goal:
    """State what the iteration must reach. The offset carries a NaN `scale` into it."""
    tol = tolerances(op.dtype).residual if settings.tol is None else settings.tol
    return Goal(jnp.asarray(tol, scale.dtype), op.offset() + 0 * scale, settings.k, sharp)


def fail_loudly(solution: Solution, scale: Array, settings: Settings) -> Solution:
    """Put NaN in place of a solution to bad input, or of one that ran out of default steps."""
    valid = jnp.isfinite(scale)
    usable = valid & (solution.converged | (settings.max_steps is not None))
    poison = jnp.where(usable, 1, jnp.nan).astype(scale.dtype)
    return solution._replace(
        s=solution.s * poison,
        V=solution.V * poison,
        U=None if solution.U is None else solution.U * poison,
        steps=solution.steps * valid,
        converged=solution.converged & valid,
    )


def _solve(op: Operator, settings: Settings, sharp: bool) -> tuple[Solution, Array]:
    k, seed = settings.k, seed_of(settings.key)
    plan = choose.choose(op, k, sharp)
    if plan.direct:
        solution = direct(op, k)
    else:
        goal = goal_of(op, op.scale, settings, sharp)
        guess = _warm_vectors(settings, op.dtype)
        if guess is not None and op.flipped:
            guess = op.rmatmat(guess)
        solution = in_rounds(op, goal, plan, seed, settings.max_steps, guess)
    if sharp and tolerances(op.dtype).eps > tolerances(float).eps:
        solution = refine(op, solution, k, tie_width(op, solution.s))
    solution = fail_loudly(solution, op.scale, settings)
    Z = op.matmat(solution.V[:, :k])
    if solution.U is None:
        solution = solution._replace(U=_left_vectors(op, Z, solution.s[:k], seed))
    return solution, Z


def _warm_vectors(settings: Settings, dtype: np.dtype[Any]) -> Array | None:
    """Return the warm start, if any, as k right vectors."""
    if settings.init is None:
        return None
    V = finite_or_zero(settings.init.conj().T).astype(dtype)[:, : settings.k]
    return jnp.pad(V, ((0, 0), (0, settings.k - V.shape[1])))


def _left_vectors(op: Operator, Z: Array, s: Array, seed: Array) -> Array:
    """Normalise the columns of `Z = X V`, and complete them where a value is zero.

    Going in order removes from each column the rounding error that the larger ones left in it.
    """
    if op.rows.axis_name is not None:
        seed = fold(seed, lax.axis_index(op.rows.axis_name))
    nonzero = s > tolerances(s.dtype).rounding * jnp.maximum(s[0], op.offset())
    return orthonormalise(divide(Z, s, nonzero), fold(seed, -2), inner_product=op.rows.inner)
