"""Projection of activations onto their leading subspace, in coordinates that stay put.

Singular vectors flip sign and swap places from batch to batch. So the layer keeps a running basis
`B`, and writes each batch in the orthonormal basis of its own subspace that lies closest to `B`:
`V polar(V^H B)` (orthogonal Procrustes). That depends on the subspace alone, so its derivative is
exact at ties. Whitening uses the symmetric inverse square root, which has the same property.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jsvd._factorise import finite_or_zero
from jsvd._linalg import divide, norm, orthonormalise
from jsvd._mesh import explicit_spec, on_mesh, split_axes
from jsvd._operators.dense import Dense, computing_type, result_type
from jsvd._operators.operator import Operator, Rows
from jsvd._options import Settings, check_scalar, checked_rank
from jsvd._random import noise, seed_of
from jsvd._results import SVDState
from jsvd._spectral import factors
from jsvd._statistics import Moments, centred, whitening_deviations
from jsvd._stream import empty_state, updated
from jsvd._sums import adjoint, dot, inner, long_dot
from jsvd._tolerances import tolerances

#: A batch that needs more steps gives the best estimate, since NaN would ruin the training run.
_MAX_STEPS = 100

_STATE_FIELDS = (
    "components",
    "singular_values",
    "explained_variance",
    "explained_variance_ratio",
    "mean",
    "n_samples",
)
_HISTORY_FIELDS = (
    "column_mean",
    "spread",
    "mean_error",
    "count_error",
    "spare_components",
    "spare_values",
    "spare_ratio",
)

#: The running statistics by name: `basis` (k, n), and the floating-point fields of a state.
#: Checkpoints store these names.
Running = dict[str, Array]


class Projection(NamedTuple):
    """The static options of a layer."""

    center: bool
    whiten: bool
    momentum: float
    dtype: DTypeLike | None
    axis_name: Hashable | None


def initial_running(key: Array, n: int, k: int, dtype: DTypeLike) -> Running:
    """Return the statistics of a new layer: no rows seen, and a random basis."""
    k = checked_rank(k, n, "the number of input features")
    state = empty_state(n, k, dtype=dtype)
    return _flatten(state, _random_basis(key, state.components))


def running_state(running: Mapping[str, Array], center: bool) -> SVDState:
    """Rebuild the state that the running statistics describe."""
    k, n = running["basis"].shape
    empty = empty_state(n, k, center=center, dtype=running["basis"].dtype)
    history = dataclasses.replace(empty.history, **{f: running[f] for f in _HISTORY_FIELDS})
    return empty.replace(history=history, **{f: running[f] for f in _STATE_FIELDS})


def project(
    options: Projection, running: Running, x: Any, mask: Any, training: bool
) -> tuple[Array, Running]:
    """Map `x` from (..., n) to (..., k), and return the new running statistics too."""
    x, n = jnp.asarray(x), running["basis"].shape[1]
    if x.shape[-1:] != (n,):
        raise ValueError(f"The input has shape {x.shape}, but the layer takes {n} features.")
    if jnp.iscomplexobj(x) and not jnp.iscomplexobj(running["basis"]):
        raise TypeError(f"The input is {x.dtype}. Give the layer a complex param_dtype.")
    check_scalar("momentum", options.momentum, "iuf", lambda m: 0 <= m <= 1, "from 0 to 1")

    def layout() -> tuple[P, P]:
        return P(*explicit_spec(x)[:-1]), P()

    run = functools.partial(_project, options=options, training=training, split=split_axes(x))
    return on_mesh(run, layout, running, x, None if mask is None else _row_mask(mask, x.shape))


def _row_mask(mask: Any, shape: tuple[int, ...]) -> Array:
    mask = jnp.asarray(mask, bool)
    if mask.ndim == len(shape):  # BatchNorm's form, with an axis for the features
        mask = mask.all(-1)
    if mask.ndim >= len(shape) or any(
        a not in (1, b) for a, b in zip(mask.shape[::-1], shape[-2::-1], strict=False)
    ):
        raise ValueError(f"mask has shape {mask.shape}, which does not broadcast to {shape[:-1]}.")
    return jnp.broadcast_to(mask, shape[:-1])


@functools.partial(jax.jit, static_argnames=("options", "training", "split"))
def _project(
    running: Running,
    x: Array,
    mask: Array | None,
    options: Projection,
    training: bool,
    split: tuple[bool, bool],
) -> tuple[Array, Running]:
    running = lax.stop_gradient(running)
    state, B = running_state(running, options.center), adjoint(running["basis"])
    X = x.reshape(-1, len(B)).astype(np.promote_types(computing_type(x.dtype), B.dtype))
    if training:
        weights = None
        if mask is not None:
            X = jnp.where(mask.reshape(-1, 1), X, finite_or_zero(X))
            weights = mask.reshape(-1).astype(X.real.dtype)
        table, rows = Dense(X, split), Rows(weights, options.axis_name)
        Y = _project_batch(table, rows, B.astype(X.dtype), options)
        running = _advance(running, state, lax.stop_gradient(table), rows, options.momentum)
    else:
        projection = _whitening(state, B) if options.whiten else B
        Y = long_dot(X - state.mean if options.center else X, projection.astype(X.dtype), 1)
    dtype = result_type(x.dtype) if options.dtype is None else options.dtype
    return Y.reshape(*x.shape[:-1], B.shape[1]).astype(dtype), running


def _project_batch(table: Dense, rows: Rows, B: Array, options: Projection) -> Array:
    """Project a batch onto its own leading subspace, in the coordinates closest to `B`."""
    moments = Moments.of(table, rows, refine=options.center)
    matrix = centred(table, moments, options.center)
    k = min(B.shape[1], table.shape[0] * rows.devices)
    settings = Settings(k, max_steps=_MAX_STEPS)
    _, core, V = factors(Operator.of(matrix, rows), settings)

    # Directions in which the batch does not vary are arbitrary, so they must not count.
    root = jnp.sqrt(jnp.maximum(moments.count, 1))
    rounding = tolerances(B.dtype).storage * norm(moments.mean) * root * options.center
    floor = lax.stop_gradient(core.tie / core.scale + rounding)

    def symmetric(power: float) -> Array:
        """Return the covariance to `power` on the directions that count, in the basis `V`."""

        def f(s: Array) -> Array:
            return (s > floor) * jnp.where(s > floor, s / root, 1) ** power

        half = core.mapped(core.sample(f))
        return dot(adjoint(half), half)

    live = symmetric(0)
    rotation = _polar(dot(live, inner(V, B)))
    return matrix.matmat(dot(V, dot(symmetric(-0.5) if options.whiten else live, rotation)))


def _polar(C: Array) -> Array:
    """Return the matrix with orthonormal rows that lies closest to `C`."""
    U, core, V = factors(Operator.of(Dense(C), Rows()), Settings(len(C)))
    return dot(dot(U, core.mapped(core.sample(jnp.ones_like))), adjoint(V))


def _advance(
    running: Running, state: SVDState, table: Dense, rows: Rows, momentum: float
) -> Running:
    """Add a batch to the running state, and turn the running basis as little as that allows."""
    settings = Settings(len(state.components), max_steps=_MAX_STEPS)
    state = updated(state, table, rows, momentum, settings)
    B, V = adjoint(running["basis"]), adjoint(state.components)
    live = whitening_deviations(state) > 0
    Q = live[:, None] * _polar(live[:, None] * inner(V, B))
    # Until the state has rank k, the old basis supplies the missing directions.
    B = dot(V, Q) + dot(B, jnp.eye(len(Q), dtype=Q.dtype) - dot(adjoint(Q), Q))
    new = _flatten(state, adjoint(B))
    usable = jnp.isfinite(B).all() & jnp.isfinite(state.history.spread)
    return {name: jnp.where(usable, new[name], old) for name, old in running.items()}


def _whitening(state: SVDState, B: Array) -> Array:
    """Return the (n, k) map that whitens by the running state, in the coordinates of `B`."""
    V, deviations = adjoint(state.components), whitening_deviations(state)
    whitening = dot(divide(V, deviations, deviations > 0), inner(V, B))
    return jnp.where(state.n_samples > 0, whitening, B)


def _flatten(state: SVDState, basis: Array) -> Running:
    public = {name: getattr(state, name) for name in _STATE_FIELDS}
    history = {name: getattr(state.history, name) for name in _HISTORY_FIELDS}
    return {"basis": basis, **public, **history}


@jax.jit
def _random_basis(key: Array, like: Array) -> Array:
    seed = seed_of(key)
    return adjoint(orthonormalise(noise(seed, (like.shape[1], like.shape[0]), like.dtype), seed))
