"""Preconditioned conjugate gradients, with one system for each column."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jsvd._linalg import abs2, divide
from jsvd._tolerances import DEFAULT_MAX_STEPS

_Map = Callable[[Array], Array]


class _Iterate(NamedTuple):
    Y: Array
    R: Array
    direction: Array
    energy: Array
    running: Array
    steps: Array


def conjugate_gradients(
    system: _Map,
    precondition: _Map,
    B: Array,
    share: ArrayLike,
    least_curvature: Array,
    max_steps: ArrayLike | None,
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
