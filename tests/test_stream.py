"""`empty_state` and `update`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_digits
from sklearn.decomposition import IncrementalPCA

import jsvd

from oracles import (
    check_state,
    compilations,
    exact,
    finite_difference,
    gaussian,
    planted,
    random_sparse,
    reference,
)

N, K = 20, 4


def low_rank_rows(m, dtype=np.float32):
    """Return rows whose rank is at most K, centred or not."""
    return planted([30, 20, 10], (m, N), dtype=dtype) + 3


def test_all_states_are_one_tree():
    empty = jsvd.empty_state(N, K)
    updated = jsvd.update(empty, low_rank_rows(10))
    chex.assert_trees_all_equal_shapes_and_dtypes(empty, updated, jsvd.fit(low_rank_rows(10), K))


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_exact_at_low_rank(center, convert):
    X, state = low_rank_rows(22), jsvd.empty_state(N, K, center=center)
    for batch in np.split(X, [1, 1, 11, 12]):
        state = jsvd.update(state, convert(batch))
    check_state(X, state, center, implicit=convert is not np.asarray)


@pytest.mark.parametrize("center", [False, True])
def test_decay_and_weights_in_a_scan(center):
    X, weights = low_rank_rows(50, np.complex64), np.arange(50.0) % 3
    weights[10:20] = 0

    def step(state, batch):
        return jsvd.update(state, batch[0], weights=batch[1], decay=0.5), None

    start = jsvd.empty_state(N, K, center=center, dtype=X.dtype)
    state, _ = jax.lax.scan(step, start, (X.reshape(5, 10, N), weights.reshape(5, 10)))
    check_state(X, state, center, weights * np.repeat(0.5 ** np.arange(4, -1, -1), 10))


@pytest.mark.parametrize("center", [False, True])
def test_continues_a_fit(center):
    X = low_rank_rows(20) + 1000 * center
    check_state(X, jsvd.update(jsvd.fit(X[:10], K, center=center), X[10:]), center)


def test_more_accurate_than_incremental_pca():
    X = load_digits().data[:1750].astype(np.float32)
    state, peer = jsvd.empty_state(64, 10, center=True), IncrementalPCA(10)
    for batch in np.split(X, 35):
        state, peer = jsvd.update(state, batch), peer.partial_fit(batch)
    _, s, Vt = reference(X - X.mean(0), 10)

    def errors(values, components):
        return abs(values / s - 1).max(), np.linalg.norm(components - components @ Vt.T @ Vt)

    ours = errors(exact(state.singular_values), exact(state.components))
    assert np.all(np.less(ours, errors(peer.singular_values_, peer.components_)))


def test_scipy_batches_share_a_program():
    state = jsvd.update(jsvd.empty_state(N, K), random_sparse((5, N)))
    with compilations() as compiled:
        for rows in 1, 17, 50:
            state = jsvd.update(state, random_sparse((rows, N), 0.3, seed=rows))
    assert not compiled
    assert state.n_samples == 73


def test_more_than_2_to_the_31_rows():
    start = jsvd.update(jsvd.empty_state(2, 1, center=True), np.ones((1, 2)), weights=[2.0**32])
    batch = jnp.full((100, 2), 2.0)
    state = jax.lax.fori_loop(0, 4096, lambda _, state: jsvd.update(state, batch), start)
    total = 2**32 + 409_600
    assert abs(float(state.n_samples) - total) <= 256
    np.testing.assert_allclose(state.mean, 1 + 409_600 / total, rtol=2e-7)


def test_gradient_reaches_the_batch_alone(x64):
    earlier, batch = low_rank_rows(10, float), gaussian(6, N, dtype=float)
    state, C = jsvd.fit(earlier, K, center=True), gaussian(K, N, seed=1)

    def loss(batch, components):
        new = jsvd.update(state.replace(components=components), batch)
        return jnp.sum(C * new.components) + new.explained_variance.sum() + new.mean.sum()

    def oracle(batch):
        X = np.vstack([earlier, batch])
        _, s, Vt = reference(X - X.mean(0), K)
        return np.sum(C * Vt) + np.sum(s**2) / len(X) + X.mean(0).sum()

    gradient, of_state = jax.jit(jax.grad(loss, (0, 1)))(batch, state.components)
    line = gaussian(6, N, seed=2)
    expected = finite_difference(oracle, batch, line)
    np.testing.assert_allclose(np.sum(gradient * line), expected, rtol=1e-6)
    np.testing.assert_array_equal(of_state, 0)


def test_bad_batches():
    state = jsvd.empty_state(N, K)
    with pytest.raises(ValueError, match="NaN or Inf"):
        jsvd.update(state, low_rank_rows(10) * np.inf)
    with pytest.raises(ValueError, match="3 columns"):
        jsvd.update(state, np.ones((2, 3)))
    with pytest.raises(ValueError, match="decay"):
        jsvd.update(state, low_rank_rows(10), decay=2)
    with pytest.raises(TypeError, match="complex state"):
        jsvd.update(state, low_rank_rows(10, np.complex64))
