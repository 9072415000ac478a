"""Work on SciPy matrices that is better done before they reach the device."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsvd._operators.chunks import LONGEST_PLAIN, aligned_empty
from jsvd._operators.convert import is_scipy
from jsvd._operators.formats import canonical
from jsvd._options import Settings

#: Multiply-adds that repay the start of a thread.
_WORK_PER_THREAD = 2**22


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


def multiply_once(X: Any, rows: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Return `X @ rows^H`. For one product, SciPy is done before the chunks could be laid out."""
    X = canonical(X)
    (m, n), indptr, indices, data = X.shape, X.indptr, X.indices[: X.nnz], X.data[: X.nnz]
    if X.nnz < n:  # a query reads few features, so gather only those
        rows, indices = rows[:, indices], np.arange(X.nnz, dtype=indices.dtype)
    long_rows = np.diff(indptr).max(initial=0) > LONGEST_PLAIN
    V = np.ascontiguousarray(rows.conj().T, np.promote_types(dtype, float) if long_rows else dtype)
    product = aligned_empty((m, V.shape[1]), dtype)

    def fill(start: int, stop: int) -> None:
        entries = slice(indptr[start], indptr[stop])
        arrays = data[entries], indices[entries], indptr[start : stop + 1] - indptr[start]
        product[start:stop] = type(X)(arrays, shape=(stop - start, len(V))) @ V

    threads = min(os.cpu_count() or 1, X.nnz * V.shape[1] // _WORK_PER_THREAD)
    if threads < 2:
        fill(0, m)
    else:
        edges = np.linspace(0, m, threads + 1).astype(int)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, edges[:-1], edges[1:]))
    return product
