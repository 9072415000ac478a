"""The empty columns of a SciPy matrix, left out of a decomposition and put back after."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsvd._operators.convert import is_scipy
from jsvd._operators.formats import canonical
from jsvd._options import Settings


class Columns(NamedTuple):
    """The columns that were kept, of `n` in all; None stands for every one."""

    kept: np.ndarray | None
    n: int

    def restore(self, x: Array) -> Array:
        """Put zeros back in the last axis of `x`."""
        return x if self.kept is None else _spread(x, self.kept, self.n)


def without_empty_columns(X: Any, settings: Settings) -> tuple[Any, Settings, Columns]:
    """Drop the empty columns of a SciPy matrix, if most are: hashed features leave millions."""
    m, n = X.shape
    if not is_scipy(X):
        return X, settings, Columns(None, n)
    X, used = canonical(X), np.arange(n) < settings.k  # room for k vectors, whatever the rank
    used[X.indices[: X.nnz]] = True
    if 2 * len(kept := np.flatnonzero(used)) > n:
        return X, settings, Columns(None, n)
    place = np.empty(n, X.indices.dtype)
    place[kept] = np.arange(len(kept))
    X = type(X)((X.data[: X.nnz], place[X.indices[: X.nnz]], X.indptr), shape=(m, len(kept)))
    if settings.init is not None:
        settings = dataclasses.replace(settings, init=settings.init[:, kept])
    return X, settings, Columns(kept, n)


@jax.jit(static_argnums=2)
def _spread(x: Array, kept: Array, n: int) -> Array:
    zeros = jnp.zeros_like(x, shape=(*x.shape[:-1], n))
    return zeros.at[..., kept].set(x, indices_are_sorted=True, unique_indices=True)
