"""The Flax layers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsvd

from oracles import exact, finite_difference, gaussian, planted, reference, relative_error

nnx = pytest.importorskip("flax.nnx")
nn = pytest.importorskip("flax.linen")

M, N, K = 64, 12, 3
DIRECTIONS = np.linalg.qr(gaussian(N, N))[0]


def batch(seed, m=M):
    """Draw rows whose three leading directions are tied, so raw singular vectors keep turning."""
    return (gaussian(m, N, seed=seed) * np.float32([5] * K + [0.3] * (N - K))) @ DIRECTIONS + 2


def make(**options):
    return jsvd.nnx.TruncatedSVD(N, K, **{"center": True, **options}, rngs=nnx.Rngs(0))


def procrustes_output(X, basis, whiten):
    Y = exact(X) - exact(X).mean(0)
    U, s, Vt = reference(Y, K)
    left, _, right = np.linalg.svd(Vt @ exact(basis).T)
    return U * (np.sqrt(len(X)) if whiten else s) @ left @ right


@nnx.jit
@nnx.grad(argnums=1)
def input_gradient(layer, x, C):
    return jnp.sum(layer(x) * C)


@pytest.mark.parametrize("whiten", [False, True])
class TestProjection:
    def test_output_and_gradient_at_ties(self, whiten):
        C, line = gaussian(M, K, seed=5), gaussian(M, N, seed=6)
        left = np.linalg.qr(np.c_[np.ones(M), gaussian(M, N)])[0][:, 1:]
        tied = (left * np.r_[9, 9, 9, np.linspace(4, 1, N - K)] @ DIRECTIONS).astype(np.float32)
        for X in batch(1), tied:
            layer = make(whiten=whiten)
            layer(batch(0))
            basis = layer.running["basis"][...]
            output = nnx.clone(layer)(X)
            assert relative_error(output, procrustes_output(X, basis, whiten)) < 1e-5
            expected = finite_difference(
                lambda X, basis=basis: np.sum(procrustes_output(X, basis, whiten) * C), X, line
            )
            np.testing.assert_allclose(np.sum(input_gradient(layer, X, C) * line), expected, 1e-3)

    def test_coordinates_stay_put(self, whiten):
        layer, probe, outputs = make(whiten=whiten), batch(99), []
        for seed in range(12):
            layer(batch(seed))
            outputs.append(layer(probe, use_running_average=True))
        assert max(relative_error(y, outputs[-1]) for y in outputs[3:]) < 0.1
        assert relative_error(layer(probe), outputs[-1]) < 0.3
        leading = layer.running["basis"][...] @ DIRECTIONS[:K].T
        np.testing.assert_allclose(np.linalg.svd(leading)[1], 1, atol=1e-3)
        assert layer.running_state().explained_variance_ratio.sum() > 0.98

    def test_hard_batches(self, whiten):
        layer, C = make(whiten=whiten), gaussian(M, K)
        constant = np.full((M, N), 0.1, np.float32)
        for X in constant, 0 * constant, planted([1], (M, N)), 1e15 * batch(0), 1e-15 * batch(0):
            assert np.isfinite(input_gradient(layer, X, C)).all()
            chex.assert_tree_all_finite(nnx.state(layer))
            basis = layer.running["basis"][...]
            np.testing.assert_allclose(basis @ basis.T, np.eye(K), atol=1e-5)
        np.testing.assert_array_equal(layer(constant), 0)

    def test_bad_batch_leaves_the_state(self, whiten):
        layer = make(whiten=whiten)
        layer(batch(0))
        before = jax.tree.map(np.array, nnx.state(layer))
        assert np.isnan(layer(batch(1) * np.inf)).all()
        chex.assert_trees_all_equal(nnx.state(layer), before)


def test_batch_smaller_than_k():
    layer, X = make(center=False), batch(0, m=2)
    assert np.isfinite(input_gradient(nnx.clone(layer), X, gaussian(2, K))).all()
    y = layer(X)
    np.testing.assert_allclose(y @ y.T, X @ X.T, rtol=1e-4)
    np.testing.assert_allclose(layer(X, use_running_average=True), y, atol=1e-3)


def test_mask_and_leading_axes():
    X = np.r_[batch(0), np.full((16, N), np.nan, np.float32)].reshape(8, 10, N)
    mask, masked, plain = ~np.isnan(X), make(), make()
    y = nnx.clone(masked)(X, mask=mask)
    np.testing.assert_array_equal(masked(X, mask=mask[..., 0]), y)
    np.testing.assert_allclose(y.reshape(-1, K)[:M], plain(batch(0)), atol=1e-3)
    np.testing.assert_allclose(*(m.running["basis"][...] for m in (masked, plain)), atol=1e-4)
    with pytest.raises(ValueError, match="mask has shape"):
        masked(X, mask=np.ones(3))


def test_bfloat16():
    layer = make(param_dtype=jnp.bfloat16)
    y = layer(batch(0).astype(jnp.bfloat16))
    assert y.dtype == jnp.bfloat16
    assert relative_error(y, make()(batch(0))) < 0.02
    assert {x.dtype for x in jax.tree.leaves(nnx.state(layer))} == {np.dtype("float32")}
    assert make(dtype=jnp.float16, use_running_average=True)(batch(0)).dtype == jnp.float16


def test_both_mode_switches():
    model = nnx.Sequential(make())
    model(batch(0))
    view = nnx.view(model, use_running_average=True)
    np.testing.assert_allclose(view(batch(1))[:5], view(batch(1)[:5]), atol=1e-5)
    model.eval()
    np.testing.assert_array_equal(model(batch(1)), view(batch(1)))
    assert model.layers[0].running["n_samples"][...] == M
    model.train()
    model(batch(1))
    np.testing.assert_allclose(model.layers[0].running["n_samples"][...], 1.9 * M)
    assert not jax.tree.leaves(nnx.state(model, nnx.Not(nnx.BatchStat)))


def test_linen_matches_nnx():
    layer, twin = jsvd.linen.TruncatedSVD(K, center=True), make()
    variables = layer.init(jax.random.key(0), batch(0), use_running_average=False)
    assert variables["batch_stats"]["running"]["n_samples"] == 0
    twin.running["basis"][...] = variables["batch_stats"]["running"]["basis"]
    y, variables = layer.apply(variables, batch(0), False, mutable="batch_stats")
    np.testing.assert_array_equal(y, twin(batch(0)))
    np.testing.assert_array_equal(layer.apply(variables, batch(1), True), twin(batch(1), True))


class TestLowRank:
    @pytest.fixture(autouse=True)
    def _full_precision(self):
        # Like Flax's own, these layers follow JAX's default, which on a GPU rounds the operands.
        with jax.default_matmul_precision("highest"):
            yield

    def test_from_linear_is_the_truncated_kernel(self):
        dense = nnx.Linear(20, N, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
        U, s, Vt = reference(dense.kernel[...], K)
        x = gaussian(5, 20)
        expected = x @ (U * s) @ Vt + dense.bias[...]
        assert relative_error(jsvd.nnx.LowRankLinear.from_linear(dense, K)(x), expected) < 1e-5
        params = jsvd.linen.LowRankDense.params_from_dense(nnx.to_pure_dict(nnx.state(dense)), K)
        y = jsvd.linen.LowRankDense(N, K).apply({"params": params}, x)
        assert relative_error(y, expected) < 1e-5

    def test_general_axes(self):
        dense = nnx.LinearGeneral(
            (4, 5),
            (3, 4),
            axis=(1, -1),
            batch_axis={0: 2},
            rngs=nnx.Rngs(0),
            bias_init=nnx.initializers.normal(1),
        )
        x = gaussian(2, 4, 7, 5)
        assert relative_error(jsvd.nnx.LowRankLinear.from_linear(dense, 12)(x), dense(x)) < 1e-5

    def test_fresh_layers_keep_the_scale(self):
        x = gaussian(200, 100)
        linen, _ = jsvd.linen.LowRankDense(80, 30).init_with_output(jax.random.key(0), x)
        for y in linen, jsvd.nnx.LowRankLinear(100, 80, 30, rngs=nnx.Rngs(0))(x):
            assert y.shape == (200, 80)
            assert 0.8 < y.std() < 1.2
        with pytest.raises(ValueError, match="rank must be from 1 to 80"):
            jsvd.nnx.LowRankLinear(100, 80, 81, rngs=nnx.Rngs(0))

    def test_compress(self):
        class Model(nnx.Module):
            def __init__(self, rngs):
                self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
                self.first = self.again = nnx.Linear(16, 16, rngs=rngs)
                self.tied, self.twin = (nnx.Linear(16, 16, rngs=rngs) for _ in range(2))
                self.twin.kernel = self.tied.kernel
                self.head = nnx.Linear(16, 2, rngs=rngs)

            def __call__(self, x):
                return self.head(self.twin(self.tied(self.again(self.first(self.attention(x))))))

        model, x = Model(nnx.Rngs(0)), gaussian(2, 5, 16)
        for _, layer in nnx.iter_modules(model):
            if hasattr(layer, "kernel") and layer is not model.head:
                layer.kernel[...] = planted([2, 1], (16, 16)).reshape(layer.kernel.shape)
        before = model(x)
        small = jsvd.nnx.compress(model, 2)
        assert relative_error(small(x), before) < 1e-4
        replaced = {p for p, m in nnx.iter_modules(small) if type(m) is jsvd.nnx.LowRankLinear}
        assert replaced == {("again",)} | {
            ("attention", n) for n in ("query", "key", "value", "out")
        }
        assert small.first is small.again
        assert small.tied.kernel is small.twin.kernel
        small.head.kernel[...] *= 0
        small.first.bias[...] += 1
        np.testing.assert_array_equal(model(x), before)
        only = jsvd.nnx.compress(model, 2, filter=nnx.PathContains("query"))
        assert (type(only.attention.query), type(only.first)) == (type(small.first), nnx.Linear)
