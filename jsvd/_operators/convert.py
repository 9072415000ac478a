"""From every kind of input to a `Matrix`."""

import sys
from typing import Any

import jax
import numpy as np
from jax import Array

from jsvd._mesh import split_axes
from jsvd._operators import formats
from jsvd._operators.dense import Dense, computing_type
from jsvd._operators.free import LinearOperator
from jsvd._operators.layout import aligned_empty
from jsvd._operators.matrix import Matrix, Table
from jsvd._operators.prepared import SparseMatrix, gather_values
from jsvd._pytree import is_traced

#: From this many entries on, NumPy copies an array faster than XLA does.
_LEAST_STAGED = 2**17


def sparse(X: Any) -> SparseMatrix:
    """Prepare a sparse matrix once, for use inside `jax.jit`, `jax.grad` and `jax.vmap`.

    Args:
        X: Any SciPy sparse matrix or array, or a BCOO or BCSR matrix. It is not changed.

    Examples:
        >>> A = jsvd.sparse(scipy.sparse.diags_array([3.0, 2.0, 1.0]))
        >>> jax.jit(jsvd.svdvals, static_argnums=1)(A, 2).round()
        Array([3., 2.], dtype=float32)
        >>> jax.grad(lambda data: jsvd.svdvals(A.with_data(data), 2).sum())(A.data).round()
        Array([1., 1., 0.], dtype=float32)
    """
    if isinstance(X, SparseMatrix):
        return X
    if not is_sparse(X):
        raise TypeError(
            f"X must be a SciPy, BCOO or BCSR sparse matrix, got {type(X).__name__}. Pass a dense "
            "array to jsvd as it is."
        )
    check_shape(X.shape)
    return formats.prepare_scipy(X) if is_scipy(X) else formats.prepare_jax(X)


def is_scipy(X: object) -> bool:
    """Tell whether `X` is a SciPy sparse matrix, without paying to import SciPy."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and module.issparse(X)


def is_sparse(X: object) -> bool:
    """Tell whether `X` is any supported sparse matrix."""
    module = sys.modules.get("jax.experimental.sparse")
    from_jax = module is not None and isinstance(X, module.BCOO | module.BCSR)
    return from_jax or is_scipy(X) or isinstance(X, SparseMatrix)


def as_input(X: Any, name: str = "X") -> Any:
    """Return `X` as something with a shape and a numeric dtype, copying as little as possible."""
    if not (isinstance(X, Array | LinearOperator) or is_sparse(X)):
        X = jax.numpy.asarray(X) if isinstance(X, list | tuple) and is_traced(X) else np.asarray(X)
        if X.dtype == object:  # such as a DataFrame of mixed numeric columns
            X = _from_objects(X, name)
    computing_type(X.dtype, name)
    return X


def check_shape(shape: tuple[int, ...], least_rows: int = 1) -> None:
    """Check that `shape` is that of a matrix."""
    if len(shape) != 2:
        fix = "Reshape it to (rows, features)"
        if len(shape) > 2:
            fix += ", or use jax.vmap for a batch of matrices"
        raise ValueError(f"X must be 2-D, but its shape is {shape}. {fix}.")
    if shape[0] < least_rows or shape[1] == 0:
        raise ValueError(f"X needs at least one row and one column, but its shape is {shape}.")


def as_matrix(X: Any) -> Matrix:
    """Convert a 2-D result of `as_input`."""
    return X if isinstance(X, LinearOperator) else as_table(X)


def as_table(X: Any) -> Table:
    """Convert a 2-D result of `as_input` that must have stored entries."""
    require_entries(X)
    if is_scipy(X):
        return formats.from_scipy(X)
    if is_sparse(X):
        return gather_values(sparse(X))
    return Dense(X, split_axes(X)) if isinstance(X, Array) else Dense(stage(X))


def require_entries(X: object) -> None:
    """Refuse a matrix-free operator."""
    if isinstance(X, LinearOperator):
        raise TypeError(
            "This function needs the entries of X, and a jsvd.operator has only products. Use "
            "jsvd.svd or jsvd.svdvals, or pass a dense or sparse matrix."
        )


def is_large_numpy(X: object) -> bool:
    """Tell whether `stage` does better than XLA at copying `X`."""
    return isinstance(X, np.ndarray) and X.size >= _LEAST_STAGED


def stage(X: np.ndarray, minus: np.ndarray | None = None) -> Any:
    """Bring `X - minus` to the computing type in at most one copy, which XLA then uses in place."""
    dtype = computing_type(X.dtype)
    usable = X.dtype == dtype and X.flags.c_contiguous and X.ctypes.data % 64 == 0
    if minus is None and (usable or not is_large_numpy(X)):
        return np.asarray(X, dtype)
    out = aligned_empty(X.shape, dtype)
    with np.errstate(over="ignore", invalid="ignore"):  # the solver reports what is not finite
        if minus is None:
            np.copyto(out, X, casting="unsafe")
        else:
            np.subtract(X, minus, out=out, casting="unsafe")
    return out


def _from_objects(X: np.ndarray, name: str) -> np.ndarray:
    try:
        return X.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers only: {error}") from None
