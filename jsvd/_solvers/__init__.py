"""Solvers for the leading singular triplets of an operator. They are never differentiated."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsvd._batching import in_tiles, over_lanes, told_lanes
from jsvd._factorise import finite_or_zero
from jsvd._linalg import orthonormalise
from jsvd._operators.operator import Normal, Operator
from jsvd._options import Settings
from jsvd._random import fold, seed_of
from jsvd._solvers import choose
from jsvd._solvers.choose import Plan
from jsvd._solvers.direct import checked_direct, direct
from jsvd._solvers.refine import refine
from jsvd._solvers.ritz import Goal
from jsvd._solvers.rounds import in_rounds
from jsvd._solvers.solution import Solution
from jsvd._staging import staged
from jsvd._tolerances import is_double, tolerances


def solve(op: Operator, settings: Settings, sharp: bool) -> tuple[Solution, Array, Array]:
    """Return the solution, its left vectors, and `X V`. On failure they are NaN.

    Unless `sharp`, the solution has one spare value at most, whatever the method.
    """
    k, side = settings.k, _short_side(op, settings.k)
    # A batch may take another method, but must give results of the same shape.
    count = choose.choose(side, settings, sharp, 1).count(side.shape[1]) if sharp else k + 1

    def run(lanes: int, op: Operator, settings: Settings) -> tuple[Solution, Array, Array]:
        plan = choose.choose(_short_side(op, k), settings, sharp, lanes)
        planned = functools.partial(_solve, plan=plan, sharp=sharp, count=count)
        return in_tiles(planned, plan.tile)(op, settings)

    result: tuple[Solution, Array, Array] = told_lanes(run)(op, settings)
    return result


def tie_width(op: Operator, s: Array) -> Array:
    """Return the distance up to which two of the singular values `s` are tied."""
    return tolerances(op.dtype).tie * jnp.maximum(s[0], op.offset())


def is_null(op: Operator, s: Array) -> Array:
    """Tell which of the singular values `s` are zero but for rounding."""
    return s <= tolerances(op.dtype).zero * jnp.maximum(s[0], op.offset())


def goal_of(op: Normal, scale: Array, settings: Settings, sharp: bool) -> Goal:
    """State what the iteration must reach. The offset carries a NaN `scale` into it."""
    tol = tolerances(op.dtype).residual if settings.tol is None else settings.tol
    return Goal(jnp.asarray(tol, scale.dtype), op.offset() + 0 * scale, settings.k, sharp)


@staged()
def fail_loudly(solution: Solution, scale: Array, settings: Settings) -> Solution:
    """Put NaN in place of a solution to bad input, or of one that ran out of default steps."""
    usable = jnp.isfinite(scale) & (solution.converged | (settings.max_steps is not None))
    poison = jnp.where(usable, 1, jnp.nan).astype(scale.dtype)
    return solution._replace(s=solution.s * poison, V=solution.V * poison)


def _solve(
    op: Operator, settings: Settings, plan: Plan, sharp: bool, count: int
) -> tuple[Solution, Array, Array]:
    k, side, seed = settings.k, _short_side(op, settings.k), seed_of(settings.key)
    solution = _search(side, settings, plan, sharp).trimmed(count)
    if side is not op:
        V = _left_vectors(side, side.matmat(solution.V), solution.s, seed)
        solution = solution._replace(V=V)
    if sharp and not is_double(op.dtype):
        solution = refine(op, solution, k, tie_width(op, solution.s))
    solution = fail_loudly(solution, op.scale, settings)
    Z = op.matmat(solution.V[:, :k])
    return solution, _left_vectors(op, Z, solution.s[:k], seed), Z


def _short_side(op: Operator, k: int) -> Operator:
    """Return the operator to search. Weights leave `op` wide, for the sake of their derivative.

    Turning it costs one more product, and must leave room for a spare vector.
    """
    m, n = op.shape
    return op.turned() if k < m <= n // 2 and op.rows.axis_name is None else op


# A rule for `vmap` asks for the same search several times over, which `jit` traces only once.
@functools.partial(jax.jit, static_argnums=(2, 3))
def _search(op: Operator, settings: Settings, plan: Plan, sharp: bool) -> Solution:
    """Follow `plan`, and its fallback where it gives up."""
    if plan.direct and plan.fallback is None:
        return direct(op, settings.k, plan.count(op.shape[1]))
    goal, seed = goal_of(op, op.scale, settings, sharp), seed_of(settings.key)
    if plan.direct:
        solution = checked_direct(op, settings.k, goal.tol)
    else:
        solution = in_rounds(op, goal, plan, seed, settings.max_steps, _warm_vectors(op, settings))
    if (fallback := plan.fallback) is None:
        return solution
    count = min(len(solution.s), fallback.count(op.shape[1]))
    solution = solution.trimmed(count)

    def mend(op: Operator, settings: Settings, solution: Solution) -> Solution:
        again = lambda: _search(op, settings, fallback, sharp).trimmed(count)  # noqa: E731
        return lax.cond(solution.converged, lambda: solution, again)

    gave_up = over_lanes(~solution.converged & jnp.isfinite(op.scale))
    return lax.cond(
        gave_up, lambda: in_tiles(mend, fallback.tile)(op, settings, solution), lambda: solution
    )


def _warm_vectors(op: Operator, settings: Settings) -> Array | None:
    """Return the warm start, if any, as k right vectors of `op`."""
    if settings.init is None:
        return None
    V = finite_or_zero(settings.init.conj().T).astype(op.dtype)[:, : settings.k]
    V = jnp.pad(V, ((0, 0), (0, settings.k - V.shape[1])))
    return op.rmatmat(V) if op.flipped else V


def _left_vectors(op: Operator, Z: Array, s: Array, seed: Array) -> Array:
    """Normalise the columns of `Z = X V`, and complete them where a value is zero.

    Going in order removes from each column the rounding error that the larger ones left in it.
    """
    if op.rows.axis_name is not None:
        seed = fold(seed, lax.axis_index(op.rows.axis_name))
    # What a small value's vector keeps of the first comes back, times s1, in its residual.
    normalised = functools.partial(orthonormalise, seed=fold(seed, -2), loss=2)
    if op.flipped or op.rows.weights is None:
        return normalised(Z, inner_product=op.inner)
    # Too few rows may have any weight to hold a completion, so here such columns stay zero.
    null = is_null(op, s)

    def inner(A: Array, B: Array) -> Array:
        return jnp.where(null | null[:, None], jnp.eye(len(s), dtype=A.dtype), op.inner(A, B))

    return normalised(Z * ~null, inner_product=inner)
