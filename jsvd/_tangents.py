"""Helpers for writing `custom_jvp` rules."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

_T = TypeVar("_T")


def is_perturbed(tangent: object) -> bool:
    """Tell whether any leaf of `tangent` may be non-zero."""
    return any(not isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangent))


def tangent_of(f: Callable[[_T], Array], primal: _T, tangent: _T) -> Array:
    """Return the JVP of `f`, spending nothing on leaves whose tangent is a symbolic zero."""
    leaves, tree = jax.tree.flatten(primal)
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangent)) if is_perturbed(t)}

    def of_moving(changed: dict[int, Array]) -> Array:
        return f(jax.tree.unflatten(tree, [changed.get(i, leaf) for i, leaf in enumerate(leaves)]))

    result: Array = jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]
    return result


def transposable(f: Callable[..., _T]) -> Callable[..., _T]:
    """Return the linear function `f` as its own JVP.

    JAX transposes the body of a `custom_jvp` function that is applied to a tangent, and ignores the
    rule. For the products here, only the rule transposes well.
    """

    def as_jvp(*args: Array) -> Any:
        return jax.jvp(f, tuple(jnp.zeros_like(x) for x in args), args)[1]

    return as_jvp
