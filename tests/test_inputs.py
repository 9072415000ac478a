"""Every kind of input, and the errors for bad ones."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

import jsvd

from oracles import check_state, check_svd, exact, gaussian, random_sparse, relative_error

SMALL = np.random.default_rng(0).integers(0, 256, (30, 20))


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda X: X.astype(np.uint8),
        lambda X: X.astype(">f8"),
        lambda X: X > 100,
        lambda X: pd.DataFrame(X).astype({0: "Int64", 1: float}),
        lambda X: jnp.asarray(X, jnp.uint8),
    ],
)
def test_dense_types_compute_in_float32(convert):
    X = convert(SMALL)
    result = jsvd.svd(X, 3)
    assert result.s.dtype == np.float32
    check_svd(np.asarray(X, float), result)


def test_memmap_is_unchanged(tmp_path):
    X = gaussian(20_000, 8) + 5
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r+")
    state, Z = jsvd.fit_transform(mapped, 2, center=True, weights=np.arange(len(X)) % 3)
    check_state(X, state, True, np.arange(len(X)) % 3, Z)
    np.testing.assert_allclose(jsvd.transform(state, mapped), Z, atol=1e-5)
    np.testing.assert_array_equal(mapped, X)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_half_precision(dtype):
    X = SMALL.astype(dtype)
    state, Z = jsvd.fit_transform(X, 3)
    check_state(SMALL, state)
    results = [Z, jsvd.transform(state, X), jsvd.inverse_transform(state, Z), jsvd.low_rank(X, 3)]
    results.append(jsvd.transform(state, jnp.asarray(X)))
    assert all(Y.dtype == dtype for Y in [*results, jsvd.spectral_map(jnp.sqrt, X, 3)])


def test_types_keep_their_precision(x64):
    for given, computed in (np.float32, np.float32), (float, float), (int, np.float32):
        state = jsvd.fit(SMALL.astype(given), 3)
        assert state.components.dtype == state.explained_variance.dtype == computed


def _messy():
    """Return unsorted entries with duplicates, explicit zeros, and empty rows and columns."""
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(2, 28, 400), rng.integers(1, 19, 400)
    data = rng.integers(0, 3, 400).astype(np.uint8) * 100
    dense = np.zeros((30, 20))
    np.add.at(dense, (rows, columns), data)
    return data, rows, columns, dense


@pytest.mark.parametrize("name", ["coo", "csr", "csc", "lil", "dok", "bsr", "dia"])
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_scipy_formats(name):
    dense = _messy()[-1]
    for flavour in "array", "matrix":
        X = getattr(scipy.sparse, f"{name}_{flavour}")(dense)
        check_state(dense, jsvd.fit(X, 3, center=True), True, implicit=True)


def test_messy_scipy_entries_are_left_alone():
    data, rows, columns, dense = _messy()
    order = np.argsort(rows, kind="stable")
    indptr = np.searchsorted(rows[order], np.arange(31))
    coo = scipy.sparse.coo_array((data, (rows, columns)), dense.shape)
    for values in data[order], data[order].astype(np.float32):
        csr = scipy.sparse.csr_array((values.copy(), columns[order], indptr), dense.shape)
        for X in coo, csr:
            check_state(dense, jsvd.fit(X, 3, center=True), True, implicit=True)
        np.testing.assert_array_equal(csr.data, values)
        np.testing.assert_array_equal(csr.indices, columns[order])
    assert coo.nnz == len(data)


def test_jax_sparse_formats_plain_and_jitted():
    data, rows, columns, dense = _messy()
    indices = np.vstack([np.c_[rows, columns], [[30, 20], [30, 3], [4, 20]]])
    padded = BCOO((jnp.asarray(np.r_[data, 7, 7, 7], jnp.uint8), indices), shape=dense.shape)

    def fit(X):
        return jsvd.fit_transform(X, 3, center=True)

    for X in padded, BCSR.fromdense(dense, nse=400), jsvd.sparse(padded):
        state, Z = jax.jit(fit)(X)
        check_state(dense, state, True, Z=Z, implicit=True)
    check_state(dense, fit(padded)[0], True, implicit=True)


def test_empty_sparse_matrix():
    X = scipy.sparse.csr_array((30, 20))
    check_svd(X, jsvd.svd(X, 3))
    empty = BCOO.fromdense(np.zeros((30, 20), np.float32))
    np.testing.assert_array_equal(jax.jit(lambda X: jsvd.svdvals(X, 3))(empty), 0)


@pytest.mark.parametrize("shape", [(70_000, 70_000), (50, 1_000_000)])
def test_huge_shapes_stay_sparse(shape):
    values = np.arange(10.0, 0, -1)
    rows, columns = (np.linspace(size - 1, 0, 10).astype(int) for size in shape)
    X = scipy.sparse.coo_array((values, (rows, columns)), shape)
    check_svd(X.tocsr(), jsvd.svd(X, 3), values)
    program = jax.jit(lambda A: jsvd.fit(A, 3, center=True)).lower(jsvd.sparse(X)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * shape[0] * shape[1]


def test_mostly_empty_columns():
    narrow = random_sparse((60, 30), 0.3)
    X = scipy.sparse.csr_array((narrow.data, 7 * narrow.indices + 2, narrow.indptr), (60, 300))
    weights = np.arange(60) % 3
    state, Z = jsvd.fit_transform(X, 3, center=True, weights=weights)
    check_state(X, state, True, weights, Z, implicit=True)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, jsvd.empty_state(300, 3))
    check_svd(X, jax.jit(lambda state: jsvd.svd(X, 3, init=state))(state))
    check_svd(X, jax.jit(lambda state: jsvd.svd(X, 3, init=state, max_steps=29))(state))
    check_svd(X, jsvd.svd(X, 50))  # past the rank


def test_transform_of_scipy_rows():
    X = random_sparse((3000, 400), 0.5)
    X.data += 1
    state = jsvd.fit(X[:40].toarray(), 16, center=True)
    for rows in X, X[:1], X[7], X[:0], 0 * X[:2], X[:5].tocoo().astype(np.int8):
        for whiten in False, True:
            expected = jsvd.transform(state, rows.toarray(), whiten=whiten)
            np.testing.assert_allclose(
                jsvd.transform(state, rows, whiten=whiten), expected, atol=1e-4
            )
    for traced in (
        jax.jit(lambda: jsvd.transform(state, X[7])),
        lambda: jax.jit(lambda s: jsvd.transform(s, X[7]))(state),
    ):
        np.testing.assert_allclose(traced(), jsvd.transform(state, X[7]), atol=1e-4)
    X.data[5] = np.inf
    with pytest.raises(ValueError, match="NaN or Inf"):
        jsvd.transform(state, X, whiten=True)


def test_transform_of_a_long_scipy_row():
    ones = np.ones((1, 2_000_000), np.float32)
    state = jsvd.empty_state(ones.size, 1).replace(components=ones / np.float32(ones.size**0.5))
    assert (
        relative_error(jsvd.transform(state, scipy.sparse.csr_array(ones)), ones.size**0.5) < 1e-6
    )


def test_prepared_matrix():
    X = random_sparse((50, 40), 0.5)
    A, V = jsvd.sparse(X), gaussian(40, 21)
    assert (A.shape, A.T.shape) == ((50, 40), (40, 50))
    np.testing.assert_array_equal(A.data, X.data)
    assert relative_error(A @ V, exact(X) @ V) < 1e-6
    assert relative_error(A @ V[:, 0], exact(X) @ V[:, 0]) < 1e-6
    assert relative_error(A.T.with_data(2j * A.data) @ np.ones(50), 2j * exact(X).sum(0)) < 1e-6
    with pytest.raises(ValueError, match="40 rows"):
        A @ np.ones(50)
    with pytest.raises(ValueError, match="one value for each"):
        A.with_data(np.ones(3))


X = SMALL.astype(np.float32)
_OPERATOR = jsvd.operator(lambda v: v, (20, 20))
MISTAKES = {
    "1-D": (lambda: jsvd.fit(X[0], 1), ValueError, r"2-D.*\(20,\).*Reshape"),
    "3-D": (lambda: jsvd.svd(X[None], 1), ValueError, "jax.vmap"),
    "empty": (lambda: jsvd.svd(X[:0], 1), ValueError, "at least one row"),
    "text": (lambda: jsvd.svd([["a"]], 1), TypeError, "must hold numbers"),
    "large k": (lambda: jsvd.svd(X, 21), ValueError, "from 1 to 20.*got 21"),
    "zero k": (lambda: jsvd.svd(X, 0), ValueError, "from 1 to 20.*got 0"),
    "float k": (lambda: jsvd.svd(X, 2.0), TypeError, "integer, got 2.0"),
    "traced k": (lambda: jax.jit(jsvd.svd)(X, 2), TypeError, "static_argnames"),
    "option": (lambda: jsvd.svd(X, 2, n_iter=3), TypeError, "'n_iter'.*max_steps"),
    "tol": (lambda: jsvd.svd(X, 2, tol=-1), ValueError, "tol.*-1"),
    "steps": (lambda: jsvd.svd(X, 2, max_steps=0), ValueError, "max_steps.*0"),
    "key": (lambda: jsvd.svd(X, 2, key=0), TypeError, "jax.random.key"),
    "init": (lambda: jsvd.svd(X, 2, init=jsvd.empty_state(9, 2)), ValueError, "9 features"),
    "axis": (lambda: jsvd.svd(X, 2, axis_name="rows"), ValueError, "shard_map"),
    "center": (lambda: jsvd.fit(X, 2, center="yes"), TypeError, "True or False"),
    "weight count": (lambda: jsvd.fit(X, 2, weights=[1]), ValueError, r"\(30,\)"),
    "weight sign": (lambda: jsvd.fit(X, 2, weights=-X[:, 0]), ValueError, "not negative"),
    "order": (lambda: jsvd.transform(X, X), TypeError, "state comes first"),
    "width": (lambda: jsvd.transform(jsvd.empty_state(9, 2), X), ValueError, "9 features"),
    "dense": (lambda: jsvd.sparse(X), TypeError, "dense array"),
    "fit operator": (lambda: jsvd.fit(_OPERATOR, 2), TypeError, "needs the entries"),
    "rebuild operator": (lambda: jsvd.low_rank(_OPERATOR, 2), TypeError, "needs the entries"),
    "matvec": (lambda: jsvd.operator(jnp.sum, (3, 3)), ValueError, "matvec must map"),
    "f": (lambda: jsvd.spectral_map(X, jnp.exp, 2), TypeError, r"spectral_map\(f, X, k\)"),
    "sparse NaN": (lambda: jsvd.svd(random_sparse() * np.nan, 2), ValueError, "NaN or Inf"),
    "overflow": (lambda: jsvd.svd(np.full((30, 20), 3e38), 3), ValueError, "too large"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(name):
    call, error, message = MISTAKES[name]
    with pytest.raises(error, match=message):
        call()
