"""From SciPy's and JAX's sparse formats to the chunked layout."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._operators.chunks import Chunks
from jsvd._operators.dense import computing_type
from jsvd._operators.layout import chunk_counts, chunk_width, lay_out
from jsvd._operators.prepared import SparseMatrix, gather_values
from jsvd._operators.sparse import Sparse
from jsvd._pytree import is_traced

_MOST_INDEXED = 2**31 - 2**10
#: One width for all padded matrices, so that they share programs.
_PADDED_WIDTH = 8


def from_scipy(X: Any) -> Sparse:
    """Lay out a SciPy matrix for one call."""
    return Sparse(*_both_layouts(canonical(X)))


def padded_from_scipy(X: Any) -> Sparse:
    """Like `from_scipy`, with empty rows and chunks added so that similar sizes share a program."""
    X = canonical(X)
    m, n = X.shape
    indptr = np.pad(X.indptr, (0, padded_size(m) - m), mode="edge")
    X = type(X)((X.data, X.indices, indptr), shape=(len(indptr) - 1, n))
    return Sparse(*_both_layouts(X, padded=True))


def padded_size(size: int, least: int = 64) -> int:
    """Round up to a power of two; large sizes, where the waste would matter, go by eighths."""
    power = 1 << (max(size, least) - 1).bit_length()
    return power if power <= 2**14 else size + -size % (power // 8)


def prepare_scipy(X: Any) -> SparseMatrix:
    """Prepare a SciPy matrix, whose values can then be replaced."""
    X = canonical(X)
    positions = np.arange(1, X.nnz + 1, dtype=np.int32)
    pattern = type(X)((positions, X.indices, X.indptr), shape=X.shape)
    layouts = jax.device_put(_both_layouts(pattern))
    return SparseMatrix(jnp.array(X.data), *layouts)


def prepare_jax(X: Any) -> SparseMatrix:
    """Prepare a BCOO or BCSR matrix, traced or not."""
    return _prepare_traced(_as_bcoo(X)) if is_traced(X) else prepare_scipy(as_scipy(X))


def as_scipy(X: Any) -> Any:
    """Convert any concrete sparse matrix to SciPy."""
    import scipy.sparse  # slow to import, and dense input never needs it

    if scipy.sparse.issparse(X):
        return X
    if isinstance(X, SparseMatrix):
        chunks = jax.device_get(gather_values(X).by_rows)
        data, columns = chunks.values.ravel(), chunks.columns.ravel()
        rows = np.repeat(chunks.row, chunks.values.shape[1])
    else:
        X = _as_bcoo(X)
        data, (rows, columns) = np.asarray(X.data, computing_type(X.dtype)), np.asarray(X.indices).T
    stored = (rows < X.shape[0]) & (columns < X.shape[1])  # BCOO's padding lies out of range
    return scipy.sparse.coo_array((data[stored], (rows[stored], columns[stored])), X.shape)


def _as_bcoo(X: Any) -> Any:
    if X.n_batch or X.n_dense:
        raise ValueError(
            f"X has n_batch={X.n_batch} and n_dense={X.n_dense}, but both must be 0. Convert it "
            "with BCOO.update_layout(n_batch=0, n_dense=0)."
        )
    _check_size(X.shape, X.nse)
    return X.to_bcoo() if hasattr(X, "indptr") else X


def canonical(X: Any) -> Any:
    """Return `X` as CSR in the computing type, without duplicates. It may share `X`'s arrays."""
    _check_size(X.shape, X.nnz)
    # Cast first: duplicates of a small integer type would overflow when summed.
    dtype = computing_type(X.dtype)
    if X.dtype != dtype and X.format in ("csr", "csc", "coo"):
        index = (X.coords,) if X.format == "coo" else (X.indices, X.indptr)
        X = type(X)((X.data.astype(dtype), *index), shape=X.shape)
    X = X.astype(dtype, copy=False).tocsr()
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _check_size(shape: tuple[int, int], entries: int) -> None:
    if max(*shape, entries) > _MOST_INDEXED:
        raise ValueError(
            f"X has shape {shape} and {entries} stored entries, but each count must be below "
            "2^31. Split the rows into blocks and use jsvd.fit_blocks."
        )


def _both_layouts(X: Any, padded: bool = False) -> tuple[Chunks, Chunks]:
    with ThreadPoolExecutor(1) as pool:  # NumPy and SciPy release the interpreter's lock
        by_rows = pool.submit(_chunks, X, padded)
        by_columns = _chunks(X.tocsc(), padded)
    return by_rows.result(), by_columns


def _chunks(X: Any, padded: bool) -> Chunks:
    """Lay out the compressed axis of a CSR or CSC matrix."""
    lines, lengths = len(X.indptr) - 1, np.diff(X.indptr)
    width = _PADDED_WIDTH if padded else chunk_width(lengths)
    count = max(1, int(chunk_counts(X.indptr, width).sum()))
    if padded:
        count = padded_size(count, least=max(256, 2 * lines if X.format == "csr" else 0))
    longest = int(lengths.max())
    return lay_out(X.data[: X.nnz], X.indices[: X.nnz], X.indptr, width, count, longest)


@jax.jit
def _prepare_traced(X: Any) -> SparseMatrix:
    m, n = X.shape
    # One entry of padding keeps an empty matrix from being a special case.
    data = jnp.pad(X.data.astype(computing_type(X.dtype)), (0, 1))
    rows, columns = jnp.pad(X.indices.astype(jnp.int32), ((0, 1), (0, 0)), constant_values=m).T
    stored = (rows < m) & (columns < n)
    rows, columns = jnp.where(stored, rows, m), jnp.where(stored, columns, n)
    position = jnp.arange(len(data), dtype=jnp.int32)

    rows, columns, order = lax.sort((rows, columns, position), num_keys=2)
    is_new = (rows != jnp.roll(rows, 1)) | (columns != jnp.roll(columns, 1))
    slot = jnp.cumsum(is_new.at[0].set(True), dtype=jnp.int32) - 1
    data = jax.ops.segment_sum(jnp.where(stored, data, 0)[order], slot, len(data))
    rows = jnp.full_like(rows, m).at[slot].set(rows)
    columns = jnp.full_like(columns, n).at[slot].set(columns)

    by_rows = _traced_chunks(rows, columns, position + 1, m, n)
    columns, rows, position = lax.sort((columns, rows, position), num_keys=1)
    by_columns = _traced_chunks(columns, rows, position + 1, n, m)
    return SparseMatrix(data[:-1], by_rows, by_columns)


def _traced_chunks(major: Array, minor: Array, position: Array, lines: int, length: int) -> Chunks:
    """Lay out entries sorted by `major`, in as many chunks as any such pattern could need."""
    entries = len(major)
    indptr = jnp.searchsorted(major, jnp.arange(lines + 1, dtype=major.dtype))
    width = chunk_width(np.arange(1, min(2 * entries // lines + 3, 100)))  # a spread about the mean
    count = entries // width + min(entries, lines)
    return lay_out(position, minor, indptr, width, count, min(entries, length))
