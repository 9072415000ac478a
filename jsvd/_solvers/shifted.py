"""The systems `(s_i^2 - X_r^H X_r) y_i = b_i`, where `X_r` is `X` without its kept triplets.

They tell how a kept vector moves out of the kept subspace, to follow a change in `X` or to remove
its own residual.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jsvd._linalg import abs2, divide, project_out
from jsvd._operators.operator import Operator
from jsvd._solvers.solution import Solution
from jsvd._sums import adjoint, dot, inner
from jsvd._tolerances import DEFAULT_MAX_STEPS, is_double, tolerances

_Map = Callable[[Array], Array]

#: If the last spare value lies nearer than this to a kept one, its solve goes on for longer.
_NEAR = 5e-3


def shifted(op: Operator, M: Array, V: Array) -> _Map:
    """Return the map from `Y` to `Y M^H M - P X^H X P Y`, where `P` projects out `V`."""
    return lambda Y: dot(Y, dot(adjoint(M), M)) - project_out(V, op.gram(project_out(V, Y)))


def inverted(system: _Map, solution: Solution, tie: Array, max_steps: Array | None) -> _Map:
    """Invert a `shifted` system. A column that is tied with the first spare one stays zero."""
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
        # What lies just past the spare vectors counts for more than the preconditioner makes it.
        distance = divide(s - spare[-1], s, free)
        share = tolerances(W.dtype).residual ** 2 * jnp.minimum(1, distance / _NEAR)
        return lambda B: _conjugate_gradients(exact, precondition, B, share, s * tie, max_steps)
    # With the whole spectrum in hand, the solve is a division. In single precision the spare pairs
    # are off by up to a thousandth of the gap, which one correction removes.
    return precondition if is_double(W.dtype) else corrected


class _Iterate(NamedTuple):
    Y: Array
    R: Array
    direction: Array
    energy: Array
    running: Array
    steps: Array


def _conjugate_gradients(
    system: _Map,
    precondition: _Map,
    B: Array,
    share: Array,
    least_curvature: Array,
    max_steps: Array | None,
) -> Array:
    """Solve for every column at once, until only this `share` of its residual's energy is left."""
    # Cotangents come at any scale, and their squares must not overflow.
    unit = jnp.max(jnp.abs(B), 0)
    B = divide(B, unit, unit > 0)
    direction = precondition(B)
    energy = _column_products(B, direction)
    goal = share * energy

    def step(it: _Iterate) -> _Iterate:
        image = system(it.direction)
        curvature = _column_products(it.direction, image)
        # A flatter direction is a tie that the solver did not see, and is held fixed as well.
        running = it.running & (curvature > least_curvature * abs2(it.direction).sum(0))
        length = divide(it.energy, curvature, running)
        R = it.R - length * image
        Z = precondition(R)
        energy = _column_products(R, Z)
        direction = Z + divide(energy, it.energy, running) * it.direction
        Y = it.Y + length * it.direction
        return _Iterate(Y, R, direction, energy, running & (energy > goal), it.steps + 1)

    budget = DEFAULT_MAX_STEPS if max_steps is None else max_steps
    end = lax.while_loop(
        lambda it: it.running.any() & (it.steps < budget),
        step,
        _Iterate(0 * direction, B, direction, energy, energy > goal, jnp.int32(0)),
    )
    return end.Y * jnp.where(end.running & (max_steps is None), jnp.nan, unit)


def _column_products(A: Array, B: Array) -> Array:
    return (A.conj() * B).real.sum(0)
