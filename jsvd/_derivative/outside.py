"""The derivative's one linear solve: how each right vector moves out of the kept subspace."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jsvd._linalg import abs2, divide
from jsvd._solvers.solution import Solution
from jsvd._sums import dot, inner
from jsvd._tangents import transposable
from jsvd._tolerances import DEFAULT_MAX_STEPS, tolerances

_Map = Callable[[Array], Array]


def solve_outside(
    system: _Map, right: Array, solution: Solution, tie: Array, max_steps: Array | None
) -> Array:
    """Solve `system(Y) = right`, whose column i is `(s_i^2 - X_r^H X_r) y_i`.

    A column whose value is tied with the first discarded one has no solution, and stays zero.
    """
    k = right.shape[1]
    s, spare, W = solution.s[:k], solution.s[k:, None], solution.V[:, k:]
    free = s - spare[0] > tie

    # The exact inverse on the spare vectors, and 1 / s_i^2 on the rest.
    plain = divide(1, s**2, free)
    correction = divide(1, (s - spare) * (s + spare), free) - plain

    def precondition(R: Array) -> Array:
        return R * plain + dot(W, correction * inner(W, R))

    def solve(_: _Map, B: Array) -> Array:
        if len(solution.s) == len(B):
            return precondition(B)
        return _conjugate_gradients(system, precondition, B, s * tie, max_steps)

    def transpose_solve(transposed: _Map, B: Array) -> Array:
        return solve(transposed, B.conj()).conj()

    result: Array = lax.custom_linear_solve(transposable(system), right, solve, transpose_solve)
    return result


class _Iterate(NamedTuple):
    Y: Array
    R: Array
    direction: Array
    energy: Array
    running: Array
    steps: Array


def _conjugate_gradients(
    system: _Map, precondition: _Map, B: Array, least_curvature: Array, max_steps: Array | None
) -> Array:
    """Run preconditioned conjugate gradients on every column at once."""
    # Cotangents come at any scale, and their squares must not overflow.
    unit = jnp.max(jnp.abs(B), 0)
    B = divide(B, unit, unit > 0)
    direction = precondition(B)
    energy = _column_products(B, direction)
    goal = tolerances(B.dtype).residual ** 2 * energy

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
