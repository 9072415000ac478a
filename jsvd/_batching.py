"""How the solvers behave under `vmap`. Nothing here may be differentiated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_Function = Callable[..., Any]


def with_rule(f: _Function, rule: _Function) -> _Function:
    """Return `f`, whose `vmap` is `rule(size, in_axes, *args)`."""
    wrapped = jax.custom_batching.custom_vmap(f)

    @wrapped.def_vmap
    def _(size: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        result = rule(size, jax.tree.map(lambda flag: 0 if flag else None, tuple(batched)), *args)
        return result, jax.tree.map(lambda _: True, result)

    return wrapped


def in_tiles(f: _Function, tile: int | None) -> _Function:
    """Make `vmap(f)` a loop over `tile` lanes at a time, or leave it whole for None.

    A tile stays in cache, and stops when its own lanes have converged.
    """
    if tile is None:
        return f

    def rule(size: int, axes: Any, *args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        flags = jax.tree.leaves(jax.tree.map(lambda _, axis: axis == 0, args, axes))

        def lane(mapped: list[Array]) -> Any:
            source = iter(mapped)
            merged = [next(source) if flag else x for x, flag in zip(leaves, flags, strict=True)]
            return (wrapped if tile == 1 else f)(*jax.tree.unflatten(tree, merged))

        mapped = [x for x, flag in zip(leaves, flags, strict=True) if flag]
        if tile == 1:
            return lax.map(lane, mapped)
        return _map_tiles(jax.vmap(lane), mapped, tile)

    wrapped = with_rule(f, rule)
    return wrapped


def _map_tiles(f: _Function, stacks: list[Array], tile: int) -> Any:
    """Apply `f` to tiles of the `stacks`. The last overlaps its neighbour, so `f` compiles once."""
    size = len(stacks[0])
    if size <= tile:
        return f(stacks)
    starts = np.arange(0, size, tile, dtype=np.int32)

    def of_tile(start: Array) -> Any:
        return f([lax.dynamic_slice_in_dim(x, start, tile) for x in stacks])

    def joined(tiles: Array) -> Array:
        lanes = lax.collapse(tiles, 0, 2)
        return jnp.concatenate([lanes[: starts[-1]], lanes[starts[-1] - size :]])

    return jax.tree.map(joined, lax.map(of_tile, starts))


def mend_lanes(f: _Function, stack: Array, results: Any, failed: Array) -> Any:
    """Replace `results` by `f` of the matrix in `stack`, for each lane that has `failed`."""

    def mend(carry: tuple[Any, Array]) -> tuple[Any, Array]:
        results, failed = carry
        lane = failed.argmax()
        results = jax.tree.map(lambda old, new: old.at[lane].set(new), results, f(stack[lane]))
        return results, failed.at[lane].set(False)

    return lax.while_loop(lambda carry: carry[1].any(), mend, (results, failed))[0]


def told_lanes(f: _Function) -> _Function:
    """Return `f` with its first argument set to the size of the nearest `vmap`, or else to 1."""

    def rule(size: int, axes: Any, *args: Any) -> Any:
        return jax.vmap(functools.partial(f, size), axes, axis_size=size)(*args)

    return with_rule(functools.partial(f, 1), rule)


@jax.custom_batching.custom_vmap
def over_lanes(x: Array) -> Array:
    """Return the largest `x` of any lane.

    On a value that differs by lane, `lax.cond` runs both branches and a loop copies its state on
    every turn. Use this where the extra work does a lane no harm.
    """
    return x


@over_lanes.def_vmap
def _over_lanes_rule(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
    return over_lanes(x.max(0, initial=x.dtype.type(0))), False
