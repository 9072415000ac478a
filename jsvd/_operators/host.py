"""One product with a NumPy or SciPy matrix, taken where the matrix lies.

Copying it for XLA, or laying it out in chunks, would take longer than the product itself.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jsvd._operators.formats import canonical
from jsvd._operators.layout import LONGEST_PLAIN, aligned_empty
from jsvd._threads import serial_lapack

#: The entries of a block of rows: it stays in cache, and repays a thread.
_BLOCK = 2**17
#: The longest sum that BLAS, which adds by blocks, keeps accurate in single precision.
_LONGEST_BLOCKED = 2**16


def dense_product(
    X: np.ndarray, mean: np.ndarray, rows: np.ndarray, dtype: np.dtype[Any]
) -> np.ndarray:
    """Return `(X - mean) @ rows^H`."""
    V = rows.conj().T.astype(_summing_type(dtype, len(mean) > _LONGEST_BLOCKED), copy=False)
    centred = mean.any()

    def block(start: int, stop: int) -> np.ndarray:
        Y = X[start:stop].astype(V.dtype, copy=False)
        return (Y - mean if centred else Y) @ V

    return _by_blocks(block, (len(X), len(rows)), dtype, max(X.size, len(X) * len(rows)))


def sparse_product(X: Any, rows: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Return `X @ rows^H`."""
    X = canonical(X)
    (m, n), indptr, indices, data = X.shape, X.indptr, X.indices[: X.nnz], X.data[: X.nnz]
    if X.nnz < n:  # a query reads few features, so gather only those
        rows, indices = rows[:, indices], np.arange(X.nnz, dtype=indices.dtype)
    long_sums = np.diff(indptr).max(initial=0) > LONGEST_PLAIN
    V = np.ascontiguousarray(rows.conj().T, _summing_type(dtype, long_sums))

    def block(start: int, stop: int) -> np.ndarray:
        entries, part = slice(indptr[start], indptr[stop]), type(X)((stop - start, len(V)))
        # The constructor would copy these views.
        part.data, part.indices = data[entries], indices[entries]
        part.indptr = indptr[start : stop + 1] - indptr[start]
        return part @ V

    return _by_blocks(block, (m, len(rows)), dtype, X.nnz)


def _summing_type(dtype: np.dtype[Any], long_sums: bool) -> np.dtype[Any]:
    return np.promote_types(dtype, float) if long_sums else dtype


def _by_blocks(
    block: Callable[[int, int], np.ndarray],
    shape: tuple[int, int],
    dtype: np.dtype[Any],
    entries: int,
) -> np.ndarray:
    """Stack the blocks of rows `block(start, stop)` of a matrix that stores this many entries."""
    m, result = shape[0], aligned_empty(shape, dtype)
    step = max(64, _BLOCK * m // max(entries, 1))

    def fill(starts: range) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # the caller reports what is not finite
            for start in starts:
                result[start : start + step] = block(start, min(start + step, m))

    starts = range(0, m, step)
    if len(starts) < 2:
        fill(starts)
    else:
        threads = min(len(starts), os.cpu_count() or 1)
        with serial_lapack(), ThreadPoolExecutor(threads) as pool:
            others = pool.map(fill, (starts[i::threads] for i in range(1, threads)))
            fill(starts[::threads])
            list(others)
    return result
