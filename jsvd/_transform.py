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
from jsvd._mesh import explicit_spec, on_mesh, split_axes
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
from jsvd._operators.host import dense_product, sparse_product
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
    shape, dtype = (*X.shape[:-1], len(state.components)), _output_type(state, X)
    if is_scipy(X):
        X = X.reshape(-1, X.shape[-1])
    if _stays_on_host(state, X):
        result = _on_host(state, X, whiten).astype(dtype, copy=False).reshape(shape)
        one_dense_row = not is_scipy(X) and X.size == X.shape[-1]
        return _put_row(result) if one_dense_row else jax.device_put(result)
    if is_sparse(X):
        X = as_table(X)
    elif not isinstance(X, Array):
        X = stage(X)

    def layout() -> tuple[P, P]:
        return P(*explicit_spec(X)[:-1]) if isinstance(X, Array) else P(), P()

    run = functools.partial(_transform, whiten=whiten, dtype=dtype)
    Z, finite = on_mesh(run, layout, state, X)
    _raise_unless(finite, "X", state)
    return Z if Z.shape == shape else Z.reshape(shape)


@jax.jit
def _put_row(Z: Array) -> Array:
    """Do what `device_put` does, in a seventh of its time. Each shape compiles once."""
    return Z


def _stays_on_host(state: SVDState, X: Any) -> bool:
    if is_traced(state) or jax.process_count() > 1:
        return False
    whole_on_cpu = jax.default_backend() == "cpu" and not split_axes(state.components)[1]
    return is_scipy(X) or (isinstance(X, np.ndarray) and whole_on_cpu)


def _on_host(state: SVDState, X: Any, whiten: bool) -> np.ndarray:
    """Transform a NumPy or SciPy matrix, with nothing to compile for a new size."""
    components, mean = np.asarray(state.components), np.asarray(state.mean)
    working = _promoted(state, X.dtype)
    with jax.ensure_compile_time_eval():
        if is_scipy(X):
            Z = sparse_product(X, components, working)
            if mean.any():
                Z -= np.asarray(_projected_mean(state))
        else:
            Z = dense_product(X.reshape(-1, len(mean)), mean, components, working)
        _raise_unless(np.isfinite(Z).all(), "X", state)
        if whiten:
            Z *= np.asarray(_whitening_factors(state))
    return Z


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
    dtype = _output_type(state, Z)
    if is_large_numpy(Z) and _stays_on_host(state, Z):
        return jax.device_put(_inverse_on_host(state, Z, whiten).astype(dtype, copy=False))
    run = functools.partial(_inverse_transform, whiten=whiten, dtype=dtype)
    Z = Z if isinstance(Z, Array) else stage(Z)

    def layout() -> tuple[P, P]:
        return P(*explicit_spec(Z)[:-1], explicit_spec(state.components)[1]), P()

    X, finite = on_mesh(run, layout, state, Z)
    _raise_unless(finite, "Z", state)
    return X


def _inverse_on_host(state: SVDState, Z: Any, whiten: bool) -> np.ndarray:
    """Write the large result into NumPy's memory, which is quicker to allocate than XLA's."""
    with jax.ensure_compile_time_eval():
        left, right, finite = jax.device_get(_inverse_factors(state, stage(Z), whiten))
    _raise_unless(finite, "Z", state)
    flat = left.reshape(-1, len(right))
    X = dense_product(flat, np.zeros(len(right)), right.conj().T, left.dtype)
    return X.reshape(*Z.shape[:-1], -1)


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


@functools.partial(jax.jit, static_argnames=("whiten", "dtype"))
def _transform(state: SVDState, X: Any, whiten: bool, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    working = _promoted(state, X.dtype)
    V = adjoint(state.components).astype(working)
    if isinstance(X, Matrix):
        Z = X.astype(working).minus(state.mean.astype(working)).matmat(V)
    else:
        flat = X.reshape(-1, X.shape[-1]).astype(working)
        # Subtracting copies X, which costs more than the product.
        Z = lax.cond(
            state.history.centered | jnp.any(state.mean != 0),
            lambda: long_dot(flat - state.mean, V, 1),
            lambda: long_dot(flat, V, 1),
        ).reshape(*X.shape[:-1], V.shape[1])
    finite = jnp.isfinite(Z).all()
    return (whitened(state, Z) if whiten else Z).astype(dtype), finite


@jax.jit
def _projected_mean(state: SVDState) -> Array:
    return long_dot(state.mean[None], adjoint(state.components), 1)[0]


@jax.jit
def _whitening_factors(state: SVDState) -> Array:
    return whitened(state, jnp.ones_like(state.singular_values))


def whitened(state: SVDState, Z: Array) -> Array:
    """Give each column of `Z` unit mean square on the training data."""
    deviations = whitening_deviations(state)
    return divide(Z, deviations, deviations != 0)


@functools.partial(jax.jit, static_argnames=("whiten", "dtype"))
def _inverse_transform(
    state: SVDState, Z: Array, whiten: bool, dtype: np.dtype[Any]
) -> tuple[Array, Array]:
    left, right, finite = _inverse_factors(state, Z, whiten)
    return dot(left, right).astype(dtype), finite


@functools.partial(jax.jit, static_argnames="whiten")
def _inverse_factors(state: SVDState, Z: Array, whiten: bool) -> tuple[Array, Array, Array]:
    Z = Z.astype(_promoted(state, Z.dtype))
    finite = jnp.isfinite(Z).all() & jnp.isfinite(state.singular_values).all()
    if whiten:
        Z = Z * whitening_deviations(state)
    # The mean rides along as one more component, which saves a pass over the large result.
    Z = jnp.concatenate([Z, jnp.ones_like(Z[..., :1])], -1)
    return Z, jnp.vstack([state.components, state.mean]), finite
