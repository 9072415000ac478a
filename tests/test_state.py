"""States and results, the transforms, and their behaviour under JAX's transformations."""

import concurrent.futures
import dataclasses
import re
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl

import jsvd
from jsvd._factorise import MANY_LANES

from oracles import (
    K,
    check_state,
    compilations,
    decaying,
    exact,
    gaussian,
    planted,
    random_sparse,
    reference,
    relative_error,
    using,
)

X = decaying((30, 20)) + 1


@pytest.fixture(scope="module")
def state():
    return jsvd.fit(X, K, center=True)


def test_result_unpacks_and_reports_the_gap():
    U, s, Vt = result = jsvd.svd(X, K)
    assert (U.shape, s.shape, Vt.shape, len(result)) == ((30, K), (K,), (K, 20), 3)
    assert result[1] is result.s
    values = reference(X, K + 1)[1]
    np.testing.assert_allclose(result.info.gap, 1 - values[K] / values[K - 1], rtol=1e-3)


def test_state_is_frozen_and_readable(state):
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.mean = 0
    assert state.replace(n_samples=1).n_samples == 1
    assert "components=float32[5, 20]" in repr(state)
    assert "n_samples=30." in repr(state)


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_transform_takes_any_leading_axes(state, array):
    expected = (exact(X) - exact(state.mean)) @ exact(state.components).T
    assert relative_error(jsvd.transform(state, array(X[0])), expected[0]) < 1e-5
    assert jsvd.transform(state, array(X[:0])).shape == (0, K)
    Z = jsvd.transform(state, array(X.reshape(2, 15, 20)))
    assert relative_error(Z, expected.reshape(2, 15, K)) < 1e-5
    U, s, Vt = reference(X - X.mean(0), K)
    rebuilt = jsvd.inverse_transform(state, Z).reshape(X.shape)
    assert relative_error(rebuilt, U * s @ Vt + X.mean(0)) < 1e-5


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_whitening(array):
    data = planted([3, 1], X.shape) + 100
    state, Z = jsvd.fit_transform(data, K, center=True, whiten=True)
    np.testing.assert_allclose(Z[:, :2].var(0), 1, rtol=1e-3)
    np.testing.assert_array_equal(Z[:, 2:], 0)
    np.testing.assert_allclose(jsvd.transform(state, array(data), whiten=True), Z, atol=1e-4)
    np.testing.assert_allclose(jsvd.inverse_transform(state, Z, whiten=True), data, atol=1e-4)


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_transform_refuses_nan(state, array):
    with pytest.raises(ValueError, match="X contains NaN"):
        jsvd.transform(state, array(X * np.nan))
    with pytest.raises(ValueError, match="Z contains NaN"):
        jsvd.inverse_transform(state, np.full(K, np.inf))


@pytest.mark.parametrize("phase", [1, 1 + 2j])
def test_large_numpy_input(phase):
    state = jsvd.fit(X * phase ** np.linspace(0, 1, 20), K, center=True)
    Vt, mean = exact(state.components), exact(state.mean)
    deviations = exact(state.singular_values) / len(X) ** 0.5
    Z = gaussian(30_000, K).reshape(3, -1, K)
    rows = np.array(jsvd.inverse_transform(state, Z, whiten=True))
    assert rows.dtype == state.components.dtype
    assert relative_error(rows, Z * deviations @ Vt + mean) < 1e-6
    assert relative_error(jsvd.transform(state, rows, whiten=True), Z) < 1e-4
    Z[-1, -1, 0] = rows[-1, -1, 0] = np.inf
    with pytest.raises(ValueError, match="X contains NaN"):
        jsvd.transform(state, rows)
    with pytest.raises(ValueError, match="Z contains NaN"):
        jsvd.inverse_transform(state, Z)


def test_scipy_sizes_share_a_program(state):
    jsvd.transform(state, random_sparse((3, 20)))
    with compilations() as compiled:
        for rows in 0, 1, 7, 40:
            batch = random_sparse((rows, 20), 0.3, seed=rows)
            expected = (exact(batch) - exact(state.mean)) @ exact(state.components).T
            np.testing.assert_allclose(jsvd.transform(state, batch), expected, atol=1e-5)
    assert not compiled


def test_truncate(state):
    check_state(X, jsvd.truncate(state, 2), center=True)
    chex.assert_trees_all_equal_shapes_and_dtypes(jsvd.truncate(state, 2), jsvd.empty_state(20, 2))
    two = float(state.explained_variance_ratio[:2].sum())
    assert len(jsvd.truncate(state, variance=two).components) == 2
    assert len(jsvd.truncate(state, variance=two + 0.01).components) == 3
    with pytest.raises(ValueError, match="out of reach"):
        jsvd.truncate(state, variance=0.999)
    with pytest.raises(TypeError, match="exactly one"):
        jsvd.truncate(state)
    with pytest.raises(TypeError, match="give k"):
        jax.jit(lambda state: jsvd.truncate(state, variance=0.5))(state)


@using("lanczos")
def test_calls_repeat_without_compiling(method):
    def call(seed):
        return jsvd.svd(decaying(), np.int64(K), key=jax.random.key(seed), tol=10.0 ** -(2 + seed))

    first = call(0)
    with compilations() as compiled:
        again, other = call(0), call(1)
    assert not compiled
    chex.assert_trees_all_equal(first, again)
    assert not np.array_equal(first.Vt, other.Vt)


def test_scan_and_cond():
    def step(state, X):
        fitted = jax.lax.cond(X[0, 0] > 0, lambda: jsvd.fit(X, K, init=state), lambda: state)
        return fitted, None

    check_state(X, jax.lax.scan(step, jsvd.empty_state(20, K), jnp.stack([X, -X]))[0])


def test_stacked_state_is_refused():
    states = jax.vmap(jax.vmap(lambda X: jsvd.fit(X, K)))(jnp.stack([X, 2 * X])[None])
    check_state(2 * X, jax.tree.map(lambda x: x[0, 1], states))
    with pytest.raises(ValueError, match="stack from vmap"):
        jsvd.transform(states, X)


@using("direct", "eigh")
def test_three_vmapped_fits_do_not_deadlock(method):
    batches = gaussian(3, MANY_LANES - 1, 48, 48)  # more lanes would not go to LAPACK
    fit = jax.vmap(lambda X: jsvd.fit(X, 4).singular_values)
    three = jax.jit(lambda a, b, c: (fit(a), fit(b), fit(c)))
    # The hang comes only now and then, so look for its cause: a LAPACK call on a whole stack.
    program = three.trace(*batches).lower(lowering_platforms=("cpu",)).as_text()
    operands = re.findall(r"@lapack_.*: \(tensor<([\dx]+)xf32>", program)
    assert {shape.count("x") for shape in operands} == {1}
    for _ in range(10):
        values = jax.block_until_ready(three(*batches))
    np.testing.assert_allclose(values, np.linalg.svd(batches, compute_uv=False)[..., :4], rtol=1e-4)


def test_a_batch_on_a_gpu_makes_nothing_large(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    X, values = gaussian(3, 501, 7), jax.jit(jax.vmap(lambda X: jsvd.svdvals(X, 2)))
    assert "501x501" not in jax.export.export(values, platforms=["cuda"])(X).mlir_module()
    np.testing.assert_allclose(values(X), np.linalg.svd(X.astype(float))[1][:, :2], rtol=1e-5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators(platform):
    def loss(X, A, small):
        state, Z = jsvd.fit_transform(X, K, center=True)
        state = jsvd.truncate(jsvd.update(state, A), 3)
        rebuilt = jsvd.inverse_transform(state, jsvd.transform(state, A))
        mapped = jax.vmap(lambda X: jsvd.spectral_map(jnp.sqrt, jsvd.low_rank(X, 2), 2))(small)
        return Z.sum() + rebuilt.sum() + mapped.sum() + jsvd.svd(X[:300, :90].T, K).U.sum()

    arguments = np.zeros((900, 800), "f"), jsvd.sparse(random_sparse((900, 800))), gaussian(2, 4, 3)
    gradient = jax.jit(jax.grad(loss, (0, 2)))
    # `export` refuses host callbacks and custom calls outside JAX's stable set.
    program = jax.export.export(gradient, platforms=[platform])(*arguments).mlir_module()
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products
    if platform == "cuda":  # on a TPU, JAX's own factorisations add products
        assert all("HIGHEST" in line for line in products)


def test_import_is_light():
    code = "import sys, jsvd; print({'flax', 'sklearn', 'scipy.sparse'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_missing_extra_says_what_to_install():
    code = "import sys, jsvd; sys.modules['flax'] = None; jsvd.nnx"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[flax]"' in result.stderr


def test_plain_calls_restore_the_blas_threads():
    jsvd.svd(X, K)
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threadpoolctl.threadpool_info()
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: jsvd.svd(X, K), range(20)))
        assert threadpoolctl.threadpool_info() == before
