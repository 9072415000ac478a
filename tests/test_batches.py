"""Large batches under `vmap`, which take other methods than single matrices do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsvd
from jsvd._factorise import completed
from jsvd._tridiagonal import are_eigenpairs, polished, rough_eigenpairs, rough_singular_pairs

from oracles import (
    SHAPE,
    K,
    check_rows,
    check_state,
    check_svd,
    decaying,
    dense_gradient,
    embedded,
    gaussian,
    hard_matrices,
    planted,
    relative_error,
    using,
)


def lanes(tree):
    tree = jax.device_get(tree)
    return (jax.tree.map(lambda x, i=i: x[i], tree) for i in range(len(jax.tree.leaves(tree)[0])))


def spectrum(rng, n, k):
    """Return singular values of a random kind: decaying, clustered, dominated or deficient."""
    i, power = np.arange(1.0, n + 1), 10 ** rng.uniform(-5, -1)
    kinds = [
        i ** -rng.uniform(0, 3),
        10 ** (-i / k * rng.uniform(0, 8)),
        rng.choice(10 ** rng.uniform(-7 * rng.random(), 0, rng.integers(1, 9)), n),
        rng.choice(10 ** rng.uniform(-3, 0, 3), n) * (1 + power * rng.random(n)),
        np.r_[1 / power, np.linspace(1, rng.random(), n - 1)],
        np.r_[1 + power, np.ones(n - 1)] * (i <= rng.integers(1, n + 1)),
        rng.random(n) * (i <= rng.integers(1, k + 1)),
    ]
    return kinds[rng.integers(len(kinds))]


def stack(count, shape, k, dtype=np.float32):
    """Return the named hard matrices, then random ones. Diagonal ones have no helpful rounding."""
    rng, matrices = np.random.default_rng(0), list(hard_matrices(shape, k).values())
    for seed in range(count - len(matrices)):
        s = spectrum(rng, min(shape), k)
        matrices.append(planted(s, shape, seed, dtype) if seed % 3 else embedded(np.diag(s), shape))
    return np.stack(matrices).astype(dtype)


@pytest.mark.parametrize(
    ("count", "shape", "k"),
    [
        (500, (8, 8), 2),
        (67, (7, 13), 7),
        (67, (70, 9), 3),
        (67, (4, 9), 2),
        (99, (170, 30), 12),
        (1200, (20, 20), 3),
        (99, (40, 50), 24),
        (307, SHAPE, K),
    ],
)
def test_every_lane_keeps_the_contract(count, shape, k):
    X = stack(count, shape, k)
    X[-1, 0, 0], X[-2, 1, 1] = np.inf, np.nan
    *good, inf, nan = lanes(jax.vmap(lambda X: jsvd.svd(X, k))(X))
    for matrix, result in zip(X, good, strict=False):
        check_svd(matrix, result)
    for result in inf, nan:
        assert not result.info.converged
        assert all(np.isnan(factor).all() for factor in result)


@pytest.mark.parametrize(
    ("count", "shape", "dtype"),
    [
        (67, (9, 6), float),
        (900, (32, 24), float),
        (300, (170, 24), float),
        (67, (24, 40), complex),
    ],
)
def test_double_precision(count, shape, dtype, x64):
    X = stack(count, shape, 4, dtype)
    for matrix, result in zip(X, lanes(jax.vmap(lambda X: jsvd.svd(X, 4))(X)), strict=True):
        check_svd(matrix, result)


@using("filtered")
def test_thousands_of_lanes(method):
    # Rare events, such as a Cholesky factorisation that breaks down, happen in some lane.
    X = gaussian(5000, 20, 20)
    values = jax.vmap(lambda X: jsvd.svdvals(X, 3))(X)
    np.testing.assert_allclose(values, np.linalg.svd(X.astype(float))[1][:, :3], rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_eigenvectors_across_lanes_need_no_fallback(dtype, x64):
    # LAPACK would mend a wrong result, and hide that the fast method is broken.
    X = decaying((30, 20), dtype=dtype) + 0.01 * gaussian(40, 30, 20, dtype=dtype)
    X[1], X[2] = embedded(np.diag(np.arange(20)), (30, 20)), np.eye(30, 20)
    G = X.mT @ X
    values, V = rough_eigenpairs(G.transpose(1, 2, 0), 7)
    V, good = polished(V.transpose(2, 0, 1))
    good &= are_eigenpairs(G, values.T, V)
    assert good[1]
    assert not good[2]
    assert good.sum() >= 36
    expected, eps = np.linalg.eigvalsh(G.astype(float))[:, :-8:-1], np.finfo(dtype).eps
    assert np.all(abs(values.T - expected) <= 10 * eps * expected[:, :1])
    for vectors in V[good]:
        check_rows(vectors.T)


@pytest.mark.parametrize(("shape", "dtype"), [((50, 36), np.float32), ((12, 12), np.float64)])
def test_singular_vectors_across_lanes_need_no_fallback(shape, dtype, x64):
    eps, i = np.finfo(dtype).eps, np.arange(shape[1])
    spectra = [1 / (1 + i), eps ** (i / 12), (i < 4) / (1 + i), 0 * i, 1e-30 / (1 + i)]
    X = np.stack([planted(s, shape, seed, dtype) for seed in range(4) for s in spectra])
    s, V = rough_singular_pairs(X.transpose(1, 2, 0), 9)
    V, good = polished(completed(s.T, V.transpose(2, 0, 1)))
    assert good.all()
    X, expected = X.astype(float), np.linalg.svd(X.astype(float))[1][:, :9]
    for values in s.T, np.linalg.norm(X @ np.asarray(V), axis=1):
        assert np.all(abs(values - expected) <= 10 * eps * expected[:, :1])


def test_tied_lanes_among_others():
    # Bisection gives copies of one vector at a tie, and orthonormalising those makes one up.
    X = (np.random.default_rng(0).random((600, 8, 8)) < 0.15).astype(np.float32)
    X[::2] = gaussian(300, 8, 8)
    for matrix, result in zip(X, lanes(jax.vmap(lambda X: jsvd.svd(X, 3))(X)), strict=True):
        check_svd(matrix, result)


def test_null_vectors_need_no_fallback():
    X = gaussian(40, 30, 4) @ gaussian(40, 4, 20, seed=1)
    X[0] = 0
    G = X.mT @ X
    values, V = rough_eigenpairs(G.transpose(1, 2, 0), 9)
    V, good = polished(completed(values.T, V.transpose(2, 0, 1)))
    good &= are_eigenpairs(G, values.T, V)
    assert good[0]
    assert good.sum() >= 36
    for vectors in V[good]:
        check_rows(vectors.T)


def test_a_batch_of_batches():
    X = stack(66, (24, 20), 8)
    results = jax.vmap(jax.vmap(lambda X: jsvd.svd(X, 8)))(X.reshape(2, 33, 24, 20))
    flat = jax.tree.map(lambda x: x.reshape(66, *x.shape[2:]), results)
    for matrix, result in zip(X, lanes(flat), strict=True):
        check_svd(matrix, result)


def test_only_the_weights_are_batched():
    X, weights = decaying((40, 24)) + 2, np.random.default_rng(0).integers(0, 3, (40, 40))
    states = jax.vmap(lambda w: jsvd.fit(X, 3, center=True, weights=w))(weights)
    for w, state in zip(weights, lanes(states), strict=True):
        check_state(X, state, True, w)


@pytest.mark.parametrize(("shape", "k"), [((8, 6), 2), ((160, 128), 8)])
def test_gradients(shape, k):
    X, C = np.stack([decaying(shape, seed=i) for i in range(32)]), gaussian(*shape)
    X[0] += 1
    gradients = jax.jit(jax.vmap(jax.grad(lambda X: jnp.sum(C * jsvd.low_rank(X, k)))))(X)
    for matrix, gradient in zip(X, gradients, strict=True):
        assert relative_error(gradient, dense_gradient(matrix, C, k)) < 1e-3


def test_a_prime_count_of_lanes_shares_one_tile():
    def factorisations(count):
        values = jax.vmap(lambda X: jsvd.svdvals(X, 4))
        return str(jax.make_jaxpr(values)(jnp.zeros((count, 32, 24)))).count(" svd[")

    assert factorisations(1999) == factorisations(2000) > 0


def test_reflections_in_several_parts(monkeypatch):
    monkeypatch.setattr("jsvd._reflections._MOST_TERMS", 4)
    X = gaussian(3, 14, 11)
    G = X.mT @ X
    values, V = rough_eigenpairs(G.transpose(1, 2, 0), 2)
    V = np.transpose(V, (2, 0, 1))
    np.testing.assert_allclose(values.T, np.linalg.eigvalsh(G)[:, :-3:-1], rtol=1e-5)
    np.testing.assert_allclose(G @ V, V * values.T[:, None], atol=1e-4)


def test_an_empty_batch():
    assert jax.vmap(lambda X: jsvd.svdvals(X, 2))(jnp.zeros((0, 8, 8))).shape == (0, 2)
