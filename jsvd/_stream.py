"""`empty_state` and `update`: a decomposition kept up to date in one pass over a stream.

A state sums up its rows by `diag(s) Vt`, which has the same Gram matrix as far as its rank goes.
An update decomposes that summary stacked on the new batch. With centring, one more row accounts for
the move of the mean.
"""

import dataclasses
import functools
import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jsvd._failure import raise_on_failure
from jsvd._linalg import abs2
from jsvd._mesh import explicit_spec, state_layout
from jsvd._operators.convert import as_input, as_table, check_shape, is_scipy
from jsvd._operators.dense import Dense, computing_type
from jsvd._operators.formats import padded_from_scipy
from jsvd._operators.matrix import Matrix, Stacked, Table
from jsvd._operators.operator import Operator, Rows
from jsvd._options import (
    Options,
    Settings,
    check_flag,
    check_scalar,
    check_state,
    checked_rank,
    checked_weights,
    settings_for,
)
from jsvd._results import SVDInfo, SVDState
from jsvd._statistics import (
    Moments,
    Variances,
    build_state,
    centred,
    column_squares,
    mean_rounding,
    with_spares,
)
from jsvd._sums import adjoint, dot, inner, long_dot
from jsvd._svd import gap_after, triplets
from jsvd._threads import decompose


def empty_state(
    n: int, k: int, *, center: bool = False, dtype: DTypeLike = jnp.float32
) -> SVDState:
    """Return a state that has seen no rows, to start a stream of [`update`][jsvd.update] calls.

    Args:
        n: The number of features.
        k: The number of components, at most `n`.
        center: Whether to subtract the running mean, which gives PCA.
        dtype: The type of the data. Integers and 16-bit floats compute in float32.

    Examples:
        >>> jsvd.empty_state(10, 3).components.shape
        (3, 10)
    """
    n = checked_rank(n, 2**31 - 1, "the largest index", "n")
    k = checked_rank(k, n, "the number of features")
    check_flag("center", center)
    state: SVDState = _empty_state(n, k, center, computing_type(dtype, "The state"))
    return state


def update(
    state: SVDState,
    X: Any,
    *,
    weights: Any = None,
    decay: float | Array = 1.0,
    **options: Unpack[Options],
) -> SVDState:
    """Add a batch of rows to a state.

    The result has the shapes and types of `state`, so it can be the carry of `lax.scan`. It equals
    [`fit`][jsvd.fit] on all the rows so far if their rank is at most k, and approximates it
    otherwise. It is differentiable in the batch; the incoming state is a constant.

    Args:
        state: From `empty_state`, `fit` or an earlier `update`.
        X: An (m, n) batch, dense or sparse, with any number of rows.
        weights: (m,) Each row counts as if repeated this many times; 0 leaves it out.
        decay: A factor from 0 to 1 on the weight of all earlier rows.
        **options: See [`Options`][jsvd.Options].

    Examples:
        >>> batches = jnp.arange(60.0).reshape(5, 4, 3)
        >>> step = lambda state, X: (jsvd.update(state, X), None)
        >>> state, _ = jax.lax.scan(step, jsvd.empty_state(3, 2, center=True), batches)
        >>> print(state.n_samples, f"{state.mean[0]:.1f}")
        20.0 28.5
    """
    check_state(state)
    X = as_input(X)
    check_shape(X.shape, least_rows=0)
    (m, n), (k, width), dtype = X.shape, state.components.shape, state.components.dtype
    if n != width:
        raise ValueError(f"X has {n} columns, but the state has {width} features. They must agree.")
    if not np.can_cast(computing_type(X.dtype), dtype, "same_kind"):
        raise TypeError(f"X is {X.dtype}, but the state is {dtype}. Start from a complex state.")
    check_scalar("decay", decay, "iuf", lambda x: 0 <= x <= 1, "a number from 0 to 1")
    settings = settings_for((n, n), k, options)
    weights = checked_weights(weights, m, dtype)
    if is_scipy(X):
        table: Table = padded_from_scipy(X)
        weights = np.ones(m, np.finfo(dtype).dtype) if weights is None else weights
        weights = weights.__array_namespace__().pad(weights, (0, table.shape[0] - m))
    else:
        table = as_table(X)

    def layout() -> Any:
        return state_layout(table.spec[1] or explicit_spec(state.components)[1])

    rows = Rows(weights, options.get("axis_name"))
    state = decompose(updated, layout, state, table, rows, decay, settings)
    raise_on_failure(state.singular_values, state.info)
    return state


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _empty_state(n: int, k: int, center: bool, dtype: np.dtype[Any]) -> SVDState:
    s, moments = jnp.zeros(k, np.finfo(dtype).dtype), Moments.empty(n, dtype)
    info = SVDInfo(jnp.bool_(False), s, jnp.int32(0), s[0])
    variances = Variances(s, s[0], s[0] + 1, moments.mean)
    return build_state(k, jnp.zeros((k, n), dtype), s, info, moments, variances, center)


@jax.jit
def updated(
    state: SVDState, table: Table, rows: Rows, decay: Array, settings: Settings
) -> SVDState:
    """Do the work of `update`, on checked arguments."""
    state, decay = lax.stop_gradient((state, jnp.asarray(decay, state.n_samples.dtype)))
    history, (k, n) = state.history, state.components.shape
    table = table.astype(state.components.dtype)
    counts = decay * state.n_samples, decay * history.count_error
    old = Moments(*counts, history.column_mean, history.mean_error)
    new = old.merged(Moments.of(table, rows, refine=True))
    moved = old.mean_from(new)

    components, s, ratio = (x[:n] for x in with_spares(state))
    summary = jnp.vstack(
        [jnp.sqrt(decay) * s[:, None] * components, history.centered * jnp.sqrt(old.count) * moved]
    )
    batch = centred(table, new, history.centered)
    op = Operator.of(*_stack(summary, batch, rows))
    result = triplets(op, dataclasses.replace(settings, k=len(s)))
    V, scale = adjoint(result.Vt), op.scale

    def along(row: Array, V: Array) -> Array:
        return long_dot(row[:, None] * scale, V, 0)[0]

    # The covariance of the old rows, in the old basis. Its second moment there is diagonal, so off
    # the diagonal only the mean counts; on it, the stored variance avoids a cancellation.
    old_mean = along(old.mean * ~history.centered, adjoint(components))
    old_variance = (history.spread * scale) ** 2
    covariance = jnp.where(
        jnp.eye(len(s), dtype=bool), ratio * old_variance, -old_mean.conj()[:, None] * old_mean
    )
    R = inner(adjoint(components), V)
    earlier = jnp.maximum((R.conj() * dot(covariance, R)).real.sum(0), 0) + abs2(along(moved, V))
    Z = batch.matmat(V * scale) - along(new.mean * ~history.centered, V)
    total = rows.across_devices(table.squared_distance(new.mean, rows.weights, scale))
    variances = Variances(
        along=old.count * earlier + column_squares(Z, rows),
        total=old.count * (old_variance + abs2(moved * scale).sum()) + total,
        scale=scale,
        rounding=mean_rounding(new.mean, isinstance(table, Dense), history.centered),
    )
    info = dataclasses.replace(
        result.info, residuals=result.info.residuals[:k], gap=gap_after(result.s, k)
    )
    return build_state(k, result.Vt, result.s, info, new, variances, history.centered)


def _stack(summary: Array, batch: Matrix, rows: Rows) -> tuple[Matrix, Rows]:
    """Join the rows of `summary`, with weight one in all, to those of `batch`."""
    summary = summary / math.sqrt(rows.devices)
    # Rows that are split over devices stay in place if every device takes some of the summary.
    parts = math.gcd(batch.shape[0], jax.device_count()) if batch.split[0] else 1
    summary = jnp.pad(summary, ((0, -len(summary) % parts), (0, 0)))

    def join(top: Array, bottom: Array) -> Array:
        rest = top.shape[1:]
        split = [x.reshape(parts, len(x) // parts, *rest) for x in (top, bottom)]
        return jnp.concatenate(split, 1).reshape(-1, *rest)

    if rows.weights is not None:
        rows = Rows(join(jnp.ones(len(summary), rows.weights.dtype), rows.weights), rows.axis_name)
    if isinstance(batch, Dense):
        return Dense(join(summary, batch.array), batch.split), rows
    return Stacked(Dense(summary), batch), rows
