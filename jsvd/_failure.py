"""Failure outside JAX transformations: the NaN that marks it becomes an exception."""

import numpy as np
from jax import Array

from jsvd._pytree import is_traced
from jsvd._results import SVDInfo
from jsvd._tolerances import DEFAULT_MAX_STEPS


def not_finite(name: str, dtype: object) -> ValueError:
    """Return the error for bad values in the argument `name`."""
    return ValueError(
        f"{name} contains NaN or Inf, or values too large for {dtype}. Drop or replace them, for "
        "example with numpy.nan_to_num."
    )


def raise_on_failure(s: Array, info: SVDInfo) -> None:
    """Raise if the singular values `s` are concrete and mark a failure."""
    if is_traced((s, info)) or np.isfinite(np.asarray(s)).all():
        return
    if info.steps == 0 or info.converged:
        raise not_finite("X", s.dtype)
    raise np.linalg.LinAlgError(
        f"The SVD did not converge in {DEFAULT_MAX_STEPS} steps: the spectrum is extremely flat "
        "around the k-th value. Raise tol, or set max_steps to get the best estimate."
    )
