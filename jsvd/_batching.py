"""How the solvers behave under `vmap`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax import lax

_F = TypeVar("_F", bound=Callable[..., Any])


def lane_by_lane(f: _F) -> _F:
    """Make `vmap(f)` a loop on the CPU, and leave it batched elsewhere.

    jaxlib 0.10.2 can deadlock when batched LAPACK calls run side by side. A loop also lets each
    lane stay in cache and stop when it has converged. `f` must not be differentiated.
    """
    wrapped = jax.custom_batching.custom_vmap(f)

    @wrapped.def_vmap
    def rule(size: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten(args)
        flags = jax.tree.leaves(batched)

        def lane(mapped: list[jax.Array]) -> Any:
            source = iter(mapped)
            merged = [next(source) if flag else x for x, flag in zip(leaves, flags, strict=True)]
            return wrapped(*jax.tree.unflatten(tree, merged))

        axes = jax.tree.unflatten(tree, [0 if flag else None for flag in flags])
        result = lax.platform_dependent(
            cpu=lambda: lax.map(lane, [x for x, flag in zip(leaves, flags, strict=True) if flag]),
            default=lambda: jax.vmap(f, axes, axis_size=size)(*args),
        )
        return result, jax.tree.map(lambda _: True, result)

    return cast(_F, functools.wraps(f)(wrapped))
