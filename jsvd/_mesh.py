"""Support for arrays that are sharded over a device mesh."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, PartitionSpec

from jsvd._results import SVDHistory, SVDState

_T = TypeVar("_T")


def split_axes(X: Any) -> tuple[bool, bool]:
    """Tell whether the leading axes of `X`, and its last axis, may be split over devices."""
    if jax.device_count() == 1 or not isinstance(X, jax.Array):
        return False, False
    if not isinstance(X, jax.core.Tracer):
        local = X.sharding.shard_shape(X.shape)
        return local[:-1] != X.shape[:-1], local[-1] != X.shape[-1]
    sharding = jax.typeof(X).sharding
    # Tracing hides automatic sharding, even the mesh when it comes from `in_shardings`.
    if sharding.mesh.empty or AxisType.Auto in sharding.mesh.axis_types:
        return True, True
    *rows, columns = explicit_spec(X)
    return any(axis is not None for axis in rows), columns is not None


def explicit_spec(X: Any) -> tuple[Any, ...]:
    """Return, for each axis of an array, the explicit mesh axes that split it, or None."""
    return tuple(jax.typeof(X).sharding.spec)


def on_mesh(f: Callable[..., _T], layout: Callable[[], object], *args: Any) -> _T:
    """Call `f(*args)`, and let the compiler shard its inside if the mesh is an explicit one.

    Explicit meshes want an output sharding for every product over a split axis. Here `layout()`
    gives them once, for the result, as a tree of `PartitionSpec`.
    """
    for leaf in jax.tree.leaves(args):
        if isinstance(leaf, jax.Array) and (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes:
            with jax.sharding.use_abstract_mesh(mesh):
                axes = mesh.explicit_axes
                return jax.sharding.auto_axes(f, axes=axes, out_sharding=layout())(*args)
    return f(*args)


def state_layout(across: Any) -> Any:
    """Return the layout of a state whose features are split over the mesh axes `across`."""
    whole: Any = PartitionSpec()
    vector: Any = PartitionSpec(across)
    rows: Any = PartitionSpec(None, across)
    history = SVDHistory(whole, vector, whole, vector, whole, rows, whole, whole)
    return SVDState(rows, whole, whole, whole, vector, whole, whole, history)
