"""`transform` and `inverse_transform`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jsvd._failure import not_finite
from jsvd._linalg import divide
from jsvd._mesh import explicit_spec, on_mesh
from jsvd._operators.convert import (
    as_input,
    as_table,
    is_large_numpy,
    is_scipy,
    is_sparse,
    require_entries,
    stage,
)
from jsvd._operators.dense import computing_type, result_type
from jsvd._operators.host import multiply_once
from jsvd._operators.matrix import Matrix
from jsvd._options import check_flag, check_state
from jsvd._pytree import is_traced
from jsvd._results import SVDState
from jsvd._statistics import whitening_deviations
from jsvd._sums import adjoint, dot, long_dot


def transform(state: SVDState, X: Any, *, whiten: bool = False) -> Array:
    """Project rows onto the components: `Z = (X - mean) V`.

    Args:
        state: A fitted state, with k components and n features.
        X: Dense with shape (..., n), a single row too, or sparse with shape (m, n). A SciPy
            matrix of a new size compiles nothing.
        whiten: Divide column j by `s_j / sqrt(n_samples)`, which gives centred training data
            unit variance. Where `s_j` is numerically zero the column is 0.

    Returns:
        `Z`, dense with shape (..., k).

    Examples:
        >>> state = jsvd.fit(jnp.diag(jnp.array([3.0, 2.0, 1.0])), 2)
        >>> jsvd.transform(state, jnp.array([5.0, 6.0, 7.0])).round()
        Array([5., 6.], dtype=float32)
    """
    X = _checked(state, X, "X", whiten)
    require_entries(X)
    shape, dtype, subtract = X.shape[:-1], _output_type(state, X), True
    if is_scipy(X):
        X = X.reshape(-1, X.shape[-1])
        if not is_traced(state):
            return jax.device_put(
                _on_host(state, X, whiten, dtype).reshape(*shape, len(state.components))
            )
    if is_sparse(X):
        X = as_table(X)
    elif is_large_numpy(X) and not is_traced(state) and computing_type(X.dtype) == state.mean.dtype:
        # Centre in the one copy that takes X to the device.
        mean = np.asarray(state.mean)
        X, subtract = stage(X, minus=mean if mean.any() else None), False
    elif not isinstance(X, Array):
        X = stage(X)

    def layout() -> tuple[P, P]:
        return P(*explicit_spec(X)[:-1]) if isinstance(X, Array) else P(), P()

    run = functools.partial(_transform, subtract=subtract, whiten=whiten, dtype=dtype)
    Z, finite = on_mesh(run, layout, state, X)
    _raise_unless(finite, "X", state)
    return Z.reshape(*shape, len(state.components))


def _on_host(state: SVDState, X: Any, whiten: bool, dtype: np.dtype[Any]) -> np.ndarray:
    """Transform a SciPy matrix, with nothing to compile for a new size."""
    with np.errstate(over="ignore", invalid="ignore"):
        Z = multiply_once(X, np.asarray(state.components), _promoted(state, X.dtype))
        if whiten or np.asarray(state.mean).any():
            with jax.ensure_compile_time_eval():
                shift, factors = jax.device_get(_shift_and_whitening(state))
            Z -= shift
            Z *= factors if whiten else 1
    _raise_unless(np.isfinite(Z).all(), "X", state)
    return Z.astype(dtype, copy=False)


def inverse_transform(state: SVDState, Z: Any, *, whiten: bool = False) -> Array:
    """Map coordinates back to rows: `Z Vt + mean`.

    Args:
        state: A fitted state, with k components and n features.
        Z: Dense with shape (..., k).
        whiten: Whether `Z` is whitened.

    Returns:
        A dense array of shape (..., n).

    Examples:
        >>> state = jsvd.fit(jnp.diag(jnp.array([3.0, 2.0, 1.0])), 2)
        >>> jsvd.inverse_transform(state, jnp.array([5.0, 6.0])).round()
        Array([5., 6., 0.], dtype=float32)
    """
    Z = _checked(state, Z, "Z", whiten)
    if not isinstance(Z, Array | np.ndarray):
        raise TypeError(f"Z must be a dense array, got {type(Z).__name__}.")
    run = functools.partial(_inverse_transform, whiten=whiten, dtype=_output_type(state, Z))
    Z = Z if isinstance(Z, Array) else stage(Z)

    def layout() -> tuple[P, P]:
        return P(*explicit_spec(Z)[:-1], explicit_spec(state.components)[1]), P()

    X, finite = on_mesh(run, layout, state, Z)
    _raise_unless(finite, "Z", state)
    return X


def _checked(state: SVDState, X: Any, name: str, whiten: bool) -> Any:
    check_state(state)
    check_flag("whiten", whiten)
    X = as_input(X, name)
    k, n = state.components.shape
    width, what = (n, "features") if name == "X" else (k, "components")
    if X.shape[-1:] != (width,):
        raise ValueError(
            f"{name} has shape {X.shape}, but the state has {width} {what}. The last axis of "
            f"{name} must have that length."
        )
    return X


def _output_type(state: SVDState, X: Any) -> np.dtype[Any]:
    dtype, fitted = result_type(X.dtype), computing_type(state.components.dtype)
    return dtype if dtype.itemsize == 2 and fitted.kind == "f" else _promoted(state, X.dtype)


def _promoted(state: SVDState, dtype: Any) -> np.dtype[Any]:
    return computing_type(np.promote_types(computing_type(dtype), state.components.dtype))


def _raise_unless(finite: Array | np.bool_, name: str, state: SVDState) -> None:
    if not is_traced(finite) and not finite:
        usable = np.isfinite(np.asarray(state.components)).all()
        raise not_finite(name if usable else "state", state.components.dtype)


@functools.partial(jax.jit, static_argnames=("subtract", "whiten", "dtype"))
def _transform(
    state: SVDState, X: Any, subtract: bool, whiten: bool, dtype: np.dtype[Any]
) -> tuple[Array, Array]:
    working = _promoted(state, X.dtype)
    V = adjoint(state.components).astype(working)
    if isinstance(X, Matrix):
        Z = X.astype(working).minus(state.mean.astype(working)).matmat(V)
    else:
        flat = X.reshape(-1, X.shape[-1]).astype(working)
        # Subtracting copies X, which costs more than the product.
        Z = lax.cond(
            subtract and state.history.centered | jnp.any(state.mean != 0),
            lambda: long_dot(flat - state.mean, V, 1),
            lambda: long_dot(flat, V, 1),
        ).reshape(*X.shape[:-1], V.shape[1])
    finite = jnp.isfinite(Z).all()
    return (whitened(state, Z) if whiten else Z).astype(dtype), finite


@jax.jit
def _shift_and_whitening(state: SVDState) -> tuple[Array, Array]:
    shift = long_dot(state.mean[None], adjoint(state.components), 1)[0]
    return shift, whitened(state, jnp.ones_like(state.singular_values))


def whitened(state: SVDState, Z: Array) -> Array:
    """Give each column of `Z` unit mean square on the training data."""
    deviations = whitening_deviations(state)
    return divide(Z, deviations, deviations != 0)


@functools.partial(jax.jit, static_argnames=("whiten", "dtype"))
def _inverse_transform(
    state: SVDState, Z: Array, whiten: bool, dtype: np.dtype[Any]
) -> tuple[Array, Array]:
    Z = Z.astype(_promoted(state, Z.dtype))
    finite = jnp.isfinite(Z).all() & jnp.isfinite(state.singular_values).all()
    if whiten:
        Z = Z * whitening_deviations(state)
    # The mean rides along as one more component, which saves a pass over the large result.
    Z = jnp.concatenate([Z, jnp.ones_like(Z[..., :1])], -1)
    return dot(Z, jnp.vstack([state.components, state.mean])).astype(dtype), finite
