"""Large batches under `vmap`, which take other methods than single matrices do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsvd

from oracles import (
    SHAPE,
    K,
    check_state,
    check_svd,
    decaying,
    dense_gradient,
    gaussian,
    hard_matrices,
    planted,
    relative_error,
)


def lanes(tree):
    tree = jax.device_get(tree)
    return (jax.tree.map(lambda x, i=i: x[i], tree) for i in range(len(jax.tree.leaves(tree)[0])))


def stack(shape, k, dtype=np.float32):
    """Return hard matrices, then clustered and graded ones: 67 lanes, so that no tile is even."""
    rng, hard = np.random.default_rng(0), list(hard_matrices(shape, k).values())
    for seed in range(67 - len(hard)):
        levels = 10 ** rng.uniform(-rng.uniform(0, 7), 0, rng.integers(1, 9))
        hard.append(
            planted(rng.choice(levels, rng.integers(1, min(shape) + 1)), shape, seed, dtype)
        )
    return np.stack(hard).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "k"), [((8, 8), 2), ((7, 13), 7), ((70, 9), 3), ((32, 24), 4), (SHAPE, K)]
)
def test_every_lane_keeps_the_contract(shape, k):
    X = stack(shape, k)
    X[-1, 0, 0], X[-2, 1, 1] = np.inf, np.nan
    *good, inf, nan = lanes(jax.vmap(lambda X: jsvd.svd(X, k))(X))
    for matrix, result in zip(X, good, strict=False):
        check_svd(matrix, result)
    for result in inf, nan:
        assert not result.info.converged
        assert all(np.isnan(factor).all() for factor in result)


@pytest.mark.parametrize(("shape", "dtype"), [((9, 6), np.float64), ((24, 40), np.complex128)])
def test_double_precision(shape, dtype, x64):
    X = stack(shape, 3, dtype)
    for matrix, result in zip(X, lanes(jax.vmap(lambda X: jsvd.svd(X, 3))(X)), strict=True):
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


def test_an_empty_batch():
    assert jax.vmap(lambda X: jsvd.svdvals(X, 2))(jnp.zeros((0, 8, 8))).shape == (0, 2)
