"""`fit`, `fit_transform` and `truncate`."""

import dataclasses
import functools
from typing import Any, Unpack

import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P

from jsvd._failure import raise_on_failure
from jsvd._mesh import state_layout
from jsvd._operators.columns import Columns, without_empty_columns
from jsvd._operators.convert import as_input, as_table, check_shape, is_large_numpy, stage
from jsvd._operators.dense import Dense, computing_type, result_type
from jsvd._operators.matrix import Table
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
from jsvd._pytree import is_traced
from jsvd._results import SVDState
from jsvd._statistics import (
    Moments,
    Variances,
    build_state,
    centred,
    column_squares,
    mean_rounding,
    spares,
    squared_spread,
    with_spares,
)
from jsvd._sums import adjoint, long_dot
from jsvd._svd import gap_after, triplets
from jsvd._threads import decompose
from jsvd._transform import whitened


def fit(
    X: Any, k: int, *, center: bool = False, weights: Any = None, **options: Unpack[Options]
) -> SVDState:
    """Fit a projection onto the k leading right singular vectors of `X`.

    Every floating-point field of the state is differentiable in `X` and `weights`.

    Args:
        X: An (m, n) matrix, dense or sparse, whose rows are samples.
        k: A static integer from 1 to `min(m, n)`.
        center: Subtract the column means first, which gives PCA. A sparse `X` stays sparse.
        weights: (m,) Each row counts as if repeated this many times; 0 leaves it out.
        **options: See [`Options`][jsvd.Options].

    Raises:
        ValueError: If `X` is not finite or the solver fails. Under a JAX transformation the
            state is NaN instead.

    Examples:
        >>> X = jnp.array([[10.0, 1.0], [10.0, -1.0], [10.0, 1.0], [10.0, -1.0]])
        >>> state = jsvd.fit(X, 2)
        >>> print(state.singular_values.round(), state.explained_variance.round())
        [20.  2.] [0. 1.]
    """
    return _checked_fit(X, k, center, weights, None, options)[0]


def fit_transform(
    X: Any,
    k: int,
    *,
    center: bool = False,
    weights: Any = None,
    whiten: bool = False,
    **options: Unpack[Options],
) -> tuple[SVDState, Array]:
    """Return the state of [`fit`][jsvd.fit] and the (m, k) [`transform`][jsvd.transform] of `X`.

    It takes no longer than `fit` alone.

    Examples:
        >>> state, Z = jsvd.fit_transform(jnp.arange(12.0).reshape(4, 3), 2, center=True)
        >>> Z.shape
        (4, 2)
    """
    check_flag("whiten", whiten)
    return _checked_fit(X, k, center, weights, whiten, options)


def truncate(state: SVDState, k: int | None = None, *, variance: float | None = None) -> SVDState:
    """Keep the first k components of `state`, or as few as explain a share of the variance.

    Args:
        state: A fitted state.
        k: A static integer, at most the number of components.
        variance: In place of `k`, a share from 0 to 1. The result's shape then depends on the
            data, so this works only outside `jax.jit`.

    Raises:
        ValueError: If all the components together explain less than `variance`.

    Examples:
        >>> X = jnp.array([[3.0, 0.0], [-3.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
        >>> jsvd.truncate(jsvd.fit(X, 2), variance=0.8).components.shape
        (1, 2)
    """
    check_state(state)
    if (k is None) == (variance is None):
        raise TypeError(f"Give exactly one of k and variance, got k={k} and variance={variance}.")
    if variance is not None:
        k = _rank_for(state, variance)
    truncated: SVDState = _truncate(
        state, checked_rank(k, len(state.components), "the components in the state")
    )
    return truncated


def _rank_for(state: SVDState, variance: float) -> int:
    check_scalar("variance", variance, "iuf", lambda x: 0 < x <= 1, "a share above 0, at most 1")
    if is_traced((state.explained_variance_ratio, variance)):
        raise TypeError(f"variance={variance} sets a shape from data. Under jit or vmap, give k.")
    ratio = np.asarray(state.explained_variance_ratio)
    explained = np.cumsum(ratio, dtype=float)
    enough = explained >= variance - 50 * np.finfo(ratio.dtype).eps
    if not enough.any():
        raise ValueError(
            f"variance={variance} is out of reach: all {len(ratio)} components explain "
            f"{explained[-1]:.4f}. Fit again with a larger k."
        )
    return int(enough.argmax()) + 1


@functools.partial(jax.jit, static_argnums=1)
def _truncate(state: SVDState, k: int) -> SVDState:
    if k == len(state.components):
        return state
    components, s, ratio = with_spares(state)
    gap = gap_after(s, k)
    return state.replace(
        components=components[:k],
        singular_values=s[:k],
        explained_variance=state.explained_variance[:k],
        explained_variance_ratio=ratio[:k],
        info=dataclasses.replace(state.info, residuals=state.info.residuals[:k], gap=gap),
        history=dataclasses.replace(
            state.history,
            spare_components=spares(components, k),
            spare_values=spares(s, k),
            spare_ratio=spares(ratio, k),
        ),
    )


def _checked_fit(
    X: Any, k: int, center: bool, weights: Any, whiten: bool | None, options: Options
) -> tuple[SVDState, Any]:
    """Fit, and transform too unless `whiten` is None."""
    X = as_input(X)
    check_shape(X.shape)
    check_flag("center", center)
    settings = settings_for(X.shape, k, options)
    weights = checked_weights(weights, X.shape[0], computing_type(X.dtype))
    rows = Rows(weights, options.get("axis_name"))
    X, settings, columns = without_empty_columns(X, settings)
    if center and is_large_numpy(X) and not is_traced(weights) and rows.axis_name is None:
        table, moments = _centre_on_host(X, weights)
    else:
        table, moments = as_table(X), None

    def layout() -> tuple[Any, P | None]:
        along, across = table.spec
        return state_layout(across), None if whiten is None else P(along, None)

    run = functools.partial(_fit, center=bool(center), whiten=whiten, dtype=result_type(X.dtype))
    state, Z = decompose(run, layout, table, rows, settings, moments)
    raise_on_failure(state.singular_values, state.info)
    return _with_all_features(state, columns), Z


def _with_all_features(state: SVDState, columns: Columns) -> SVDState:
    def restored(tree: Any, *names: str) -> Any:
        return dataclasses.replace(tree, **{f: columns.restore(getattr(tree, f)) for f in names})

    history = restored(state.history, "column_mean", "mean_error", "spare_components")
    return restored(state.replace(history=history), "components", "mean")


def _centre_on_host(X: np.ndarray, weights: Any) -> tuple[Table, Moments]:
    """Centre `X` in the one copy that takes it to the device."""
    dtype = computing_type(X.dtype)
    weights = np.ones(len(X)) if weights is None else np.asarray(weights, float)
    count = weights.sum(dtype=float)
    with np.errstate(over="ignore", invalid="ignore"):  # the solver reports what is not finite
        exact = np.einsum("i,ij->j", weights / (count or 1), X, casting="same_kind")
        mean = exact.astype(dtype)
        real = np.finfo(dtype).dtype.type
        moments: Any = (real(count), real(0), mean, (exact - mean).astype(dtype))
    return Dense(stage(X, minus=exact)), Moments(*moments)


@functools.partial(jax.jit, static_argnames=("center", "whiten", "dtype"))
def _fit(
    table: Table,
    rows: Rows,
    settings: Settings,
    removed: Moments | None,
    center: bool,
    whiten: bool | None,
    dtype: np.dtype[Any],
) -> tuple[SVDState, Array | None]:
    """Fit `table`, from which the mean in `removed`, if given, is already subtracted."""
    table = table.astype(table.dtype)
    moments = removed or Moments.of(table, rows, refine=center)
    matrix = centred(table, moments, center and not removed)
    op = Operator.of(matrix, rows)
    result = triplets(op, settings)
    s, components, info = result.s, result.Vt, result.info
    Z = matrix.matmat(adjoint(components))

    total = squared_spread(table, op, moments.mean, center)
    Z_mean = Moments.of(Dense(Z), rows, refine=False).mean
    along = column_squares((Z - Z_mean) * op.scale, rows)
    rounding = mean_rounding(moments.mean, isinstance(table, Dense), center)
    variances = Variances(along, total, op.scale, rounding)
    state = build_state(settings.k, components, s, info, moments, variances, center)

    if whiten is None:
        return state, None
    if center:  # `transform` subtracts the rounded mean
        Z = Z + long_dot(moments.mean_error[:, None], adjoint(components), 0)
    return state, (whitened(state, Z) if whiten else Z).astype(dtype)
