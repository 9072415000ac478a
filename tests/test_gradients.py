"""Derivatives against two oracles: float64 finite differences, and autodiff of a full SVD."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO

import jsvd
from jsvd._solvers import choose

from oracles import (
    SHAPE,
    K,
    decaying,
    dense_gradient,
    embedded,
    exact,
    finite_difference,
    gaussian,
    largest_array,
    planted,
    random_sparse,
    reference,
    relative_error,
    using,
)


def linear(outputs):
    """Return a fixed, random, real linear function of some arrays."""
    terms = [x * gaussian(*x.shape, seed=i + 7, dtype=x.dtype) for i, x in enumerate(outputs)]
    return sum(term.sum().real for term in terms)


def reference_map(f, X, k):
    U, s, Vt = reference(X, k)
    return U * f(s) @ Vt


def check_gradient(gradient, oracle, X, tolerance=1e-6):
    """Compare with finite differences of `oracle` along the gradient, and along random lines."""
    gradient, X = exact(gradient), exact(X)
    size = np.linalg.norm(gradient)
    lines = [gaussian(*X.shape, seed=seed, dtype=X.dtype) for seed in (11, 12)]
    for line in gradient.conj() / size, *lines:
        expected = finite_difference(oracle, X, line, 1e-5 / np.linalg.norm(line))
        assert abs((gradient * line).sum().real - expected) <= tolerance * size * 3


@jax.jit(static_argnums=2)
@jax.grad
def low_rank_gradient(X, C, k, key=None):
    return jnp.sum(C * jsvd.low_rank(X, k, key=key))


@jax.jit
@jax.grad
def factors_gradient(X):
    return linear(jsvd.svd(X, K))


@pytest.mark.parametrize(
    ("method", "shape", "dtype"),
    [
        ("direct", SHAPE, np.complex128),
        ("eigh", SHAPE[::-1], np.float64),
        ("gram", (90, 90), np.float64),
        ("lanczos", SHAPE, np.float64),
        ("lanczos", SHAPE[::-1], np.complex128),
    ],
    indirect=["method"],
)
def test_factors(method, x64, shape, dtype):
    X = decaying(shape, dtype=dtype)
    check_gradient(factors_gradient(X), lambda X: linear(reference(X, K)), X)


def with_gap(gap, last=0.3):
    return planted(np.r_[np.linspace(1, last, K), (last - gap) * np.linspace(1, 0.1, 85)])


class TestSinglePrecision:
    C = gaussian(*SHAPE, seed=3)

    def test_accuracy_by_gap(self, method):
        for gap in 0.1, 0.03, 0.003, 1e-3, 3e-4, 1.01e-4:
            X = with_gap(gap)
            expected = dense_gradient(X, self.C, K)
            for key in map(jax.random.key, range(2)):
                assert relative_error(low_rank_gradient(X, self.C, K, key), expected) < 1e-3

    def test_kept_values_far_below_the_largest(self, method):
        for seed, tail in enumerate(np.geomspace(5e-5, 2e-3, 12)):
            values = np.r_[1, np.full(K - 1, tail + 1.05e-4), tail * np.linspace(1, 0.9, 85)]
            X = planted(values, seed=seed)
            gradient = low_rank_gradient(X, self.C, K, jax.random.key(0))
            assert relative_error(gradient, dense_gradient(X, self.C, K)) < 1e-3

    def test_tied_and_nearly_tied_kept_values(self, method):
        for gap in 0, 1e-7, 1e-5, 1e-4:
            X = planted(np.r_[1, 1 - gap, 0.6, 0.6, 0.6 - gap, np.linspace(0.5, 0, 85)])
            gradient = low_rank_gradient(X, self.C, K, jax.random.key(0))
            check_gradient(gradient, lambda X: np.sum(self.C * reference_map(abs, X, K)), X, 1e-4)

    def test_no_derivative_gives_an_ordinary_gradient(self, method):
        ties = [
            np.zeros(SHAPE, np.float32),
            embedded(np.diag([3, 3, 3, 3, 2, 2, 1])),
            planted(np.ones(90)),
            planted(np.r_[2, np.ones(40), np.linspace(0.9, 0, 49)]),
            planted([2, 1]),
        ]
        for X in ties:
            size = np.linalg.norm(low_rank_gradient(X, self.C, K, jax.random.key(0)))
            assert 0 < size < 3 * np.linalg.norm(self.C)
        for gap in [*np.logspace(-1, -8, 22), 0]:
            assert np.isfinite(low_rank_gradient(with_gap(gap), self.C, K, jax.random.key(0))).all()

    @using("lanczos")
    def test_a_cut_through_many_nearly_equal_values(self, method):
        X = planted(np.r_[2, np.linspace(1, 1 - 1e-5, 40), np.linspace(0.9, 0, 49)])
        for key in jax.random.split(jax.random.key(0), 8):
            assert np.linalg.norm(low_rank_gradient(X, self.C, K, key)) < 3 * np.linalg.norm(self.C)

    @pytest.mark.parametrize("gap", [4e-4, 2e-4])
    def test_many_tied_values_just_below_the_cut(self, method, gap):
        for seed, copies in enumerate(range(9, 24)):
            rest = np.linspace(0.9, 0, 85 - copies)
            X = planted(np.r_[np.ones(K), np.full(copies, 1 - gap), rest], seed=seed)
            gradient = low_rank_gradient(X, self.C, K, jax.random.key(seed))
            assert relative_error(gradient, dense_gradient(X, self.C, K)) < 1e-3

    @using("lanczos")
    def test_factors_at_ties_and_scales(self, method):
        for X in np.zeros(SHAPE, np.float32), planted(np.ones(90)), planted([2, 1]):
            assert np.linalg.norm(factors_gradient(X)) < 1e3
        gradient = jax.jit(jax.grad(lambda X: jsvd.svdvals(X, K).sum()))
        U, _, Vt = reference(decaying(), K)
        for scale in np.float32([1e-20, 1, 1e20]):
            assert relative_error(gradient(decaying() * scale), U @ Vt) < 1e-3
            scaled = low_rank_gradient(decaying() * scale, self.C / scale, K, jax.random.key(0))
            assert relative_error(scaled * scale, dense_gradient(decaying(), self.C, K)) < 1e-3

    @using("lanczos")
    def test_few_steps_give_a_finite_gradient(self, method):
        gradient = jax.jit(jax.grad(lambda X, n: linear(jsvd.svd(X, K, max_steps=n))))
        for steps in 1, 2, 5:
            assert np.isfinite(gradient(gaussian(*SHAPE), steps)).all()

    @using("lanczos")
    def test_failed_solve_is_nan(self, method, monkeypatch):
        monkeypatch.setattr("jsvd._solvers.conjugate.DEFAULT_MAX_STEPS", 1)
        assert np.isnan(jax.grad(lambda X: jsvd.svd(X, 2).Vt.sum())(gaussian(101, 91))).any()


def test_orthogonal_matrix():
    X, C = np.linalg.qr(gaussian(1500, 1000))[0], gaussian(1500, 1000, seed=1)
    assert 0 < np.linalg.norm(low_rank_gradient(X, C, 10)) < np.linalg.norm(C)


def test_small_exact_cases():
    C = np.zeros((3, 3), np.float32)
    C[0, 1] = 1
    np.testing.assert_allclose(low_rank_gradient(np.diag([3.0, 3, 1]), C, 2), C, atol=1e-6)
    X, C = np.ones((6, 4), np.float32), gaussian(6, 4)
    check_gradient(low_rank_gradient(X, C, 1), lambda X: np.sum(C * reference_map(abs, X, 1)), X)
    np.testing.assert_allclose(low_rank_gradient(X, C, 4), C, atol=1e-5)


def reference_fit(X, weights, center):
    mean = np.average(X, 0, weights)
    Y = X - center * mean
    values, V = np.linalg.eigh(Y.conj().T * weights @ Y)  # takes a slightly negative weight too
    s, Vt = np.sqrt(values[::-1][:K]), reference((V * np.arange(len(V))).conj().T, K)[2]
    Z = Y @ Vt.conj().T
    variance = np.average(abs(Z - np.average(Z, 0, weights)) ** 2, 0, weights)
    total = np.average(abs(X - mean) ** 2, 0, weights).sum()
    white = Z / s * np.sqrt(weights.sum())
    mean, count = center * mean, weights.sum()
    return Vt, s, variance, variance / total, mean, count, white, white, Z @ Vt + mean


def fitted(X, weights, center):
    state, Z = jsvd.fit_transform(X, K, center=center, weights=weights, whiten=True)
    again = jsvd.transform(state, X, whiten=True)
    return *jax.tree.leaves(state)[:6], Z, again, jsvd.inverse_transform(state, Z, whiten=True)


@pytest.mark.parametrize(
    ("method", "center", "dtype", "shape"),
    [
        ("direct", False, np.float64, SHAPE),
        ("lanczos", True, np.complex128, SHAPE),
        ("eigh", True, np.float64, (20, 50)),
    ],
    indirect=["method"],
)
def test_state_and_transforms(method, x64, center, dtype, shape):
    X, w = decaying(shape, dtype=dtype) + 0.01, np.arange(shape[0]) % 4 / 2
    dX, dw = jax.jit(jax.grad(lambda X, w: linear(fitted(X, w, center)), (0, 1)))(X, w)
    check_gradient(dX, lambda X: linear(reference_fit(X, w, center)), X)
    check_gradient(dw, lambda w: linear(reference_fit(X, w, center)), w)


@pytest.mark.parametrize("shape", [(12, 8), (12, 80)])
def test_masked_rows_beside_a_rank_below_k(shape):
    X, w = gaussian(*shape), np.float32([1, 2, 1] + [0] * 9)

    @jax.jit
    @jax.grad
    def gradient(w, kept):
        state = jsvd.fit(X, K, weights=w)
        return linear([state.components * kept[:, None], state.singular_values * kept])

    def expected(w):
        values, V = np.linalg.eigh(exact(X).T * w @ exact(X))
        Vt = reference((V * np.arange(len(V))).T, K)[2]
        return linear([Vt * kept[:, None], np.sqrt(abs(values[::-1][:K])) * kept])

    kept = np.arange(K) < 3
    assert np.linalg.norm(gradient(w, kept | True)) < 1e3
    # A step in a zero weight adds a value of its own, which these three do not feel.
    check_gradient(gradient(w, kept), expected, w)


@pytest.mark.parametrize("wrap", ["prepared", "bcoo"])
def test_stored_values(x64, wrap):
    X = random_sparse(SHAPE if wrap == "prepared" else (20, 30), 0.3, dtype=np.float64)
    X.data[0] = 0
    A, B, ones = jsvd.sparse(X), BCOO.from_scipy_sparse(X), np.ones(X.shape[0])

    def loss(data):
        given = A.with_data(data) if wrap == "prepared" else BCOO((data, B.indices), shape=B.shape)
        return linear(fitted(given, None, True))

    def oracle(data):
        dense = scipy.sparse.csr_array((data, X.indices, X.indptr), X.shape).toarray()
        return linear(reference_fit(dense, ones, True))

    check_gradient(jax.jit(jax.grad(loss))(X.data), oracle, X.data)


def test_sparse_gradient_makes_nothing_large():
    A, k = jsvd.sparse(random_sparse((2000, 1500), 0.1)), 40
    gradient = jax.vmap(jax.grad(lambda data: linear(jsvd.svd(A.with_data(data), k))))
    assert largest_array(gradient, jnp.stack([A.data] * 2)) < 2 * 3 * len(A.data)


@using("lanczos")
def test_values_need_no_linear_solve(method):
    def solves(loss):
        program = jax.make_jaxpr(jax.grad(loss))(decaying())
        return "custom_linear_solve" in str(program)

    assert solves(lambda X: jsvd.svd(X, K).Vt.sum())
    assert not solves(lambda X: jsvd.svd(X, K).s.sum())
    assert not solves(lambda X: jsvd.fit(X, K).singular_values.sum())


class TestSpectralMap:
    @pytest.mark.parametrize("dtype", [np.float32, np.complex64])
    def test_at_ties_with_a_learned_threshold(self, dtype):
        def shrink(s, threshold):
            return (s > threshold) * (s - threshold) ** 2 + s

        @jax.jit
        def gradients(X):
            def loss(X, threshold):
                return linear([jsvd.spectral_map(lambda s: shrink(s, threshold), X, 4)])

            return jax.grad(loss, (0, 1))(X, 1.5)

        def oracle(X, threshold):
            return linear([reference_map(lambda s: shrink(s, threshold), X, 4)])

        for gap in 0, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 0.5:
            X = planted([3, 3 - gap, 1.2, 1.2 - gap, 0.3], (6, 9), dtype=dtype)
            dX, dt = gradients(X)
            check_gradient(dX, lambda X: oracle(X, 1.5), X, 1e-4)
            expected = finite_difference(lambda t, X=X: oracle(X, t), 1.5, 1)
            np.testing.assert_allclose(dt, expected, rtol=1e-4)

    def test_zero_values_give_an_ordinary_gradient(self):
        gradient = jax.jit(jax.grad(lambda X: linear([jsvd.spectral_map(jnp.sqrt, X, 4)])))
        for X in planted([2, 1], (6, 9)), np.zeros((6, 9), np.float32):
            assert np.linalg.norm(gradient(X)) < 20


def test_round_trip_at_ties():
    @jax.jit
    @jax.grad
    def gradient(X):
        state = jsvd.fit(X, K)
        return linear([jsvd.inverse_transform(state, jsvd.transform(state, X))])

    for gap in 0, 1e-7, 1e-5, 6e-5, 1e-4, 1e-3:
        X = planted(np.r_[1, 1 - gap, 0.6, 0.6, 0.6 - gap, np.linspace(0.5, 0, 15)], (30, 20))
        check_gradient(gradient(X), lambda X: linear([reference_map(abs, X, K)]), X, 3e-4)


def everything(X):
    mapped = jsvd.spectral_map(jnp.sin, X, 2)
    return linear([*jsvd.svd(X, 2), mapped])


def everything_by_full_svd(X):
    U, s, Vt = jnp.linalg.svd(X, full_matrices=False)
    U, s, Vt = U[:, :2], s[:2], Vt[:2]
    phase = jnp.sign(Vt[jnp.arange(2), jnp.abs(Vt).argmax(1)])
    return linear([U * phase, s, Vt / phase[:, None], U * jnp.sin(s) @ Vt])


class TestModes:
    def test_hessian(self, x64):
        X = gaussian(4, 5, dtype=np.float64)
        expected = jax.jit(jax.hessian(everything_by_full_svd))(X)
        assert relative_error(jax.jit(jax.hessian(everything))(X), expected) < 1e-9
        assert relative_error(jax.jit(jax.jacrev(jax.jacrev(everything)))(X), expected) < 1e-9

    @pytest.mark.parametrize("kind", ["complex", "sparse"])
    @using("lanczos")
    def test_second_order(self, method, x64, kind):
        dtype = np.complex128 if kind == "complex" else np.float64
        X, line = decaying(dtype=dtype), gaussian(*SHAPE, dtype=dtype)
        A = jsvd.sparse(scipy.sparse.csr_array(X))

        def loss(X):
            return linear(jsvd.svd(A.with_data(X.ravel()) if kind == "sparse" else X, K))

        product = jax.jit(lambda X: jax.jvp(jax.grad(loss), (X,), (line,)))
        expected = finite_difference(lambda X: exact(product(X)[0]), X, line)
        assert relative_error(product(X)[1], expected) < 1e-5

    @using("lanczos")
    def test_batches_checkpoints_and_a_bad_lane(self, method):
        def loss(X):
            return linear(jsvd.svd(X, K))

        X = np.stack([decaying(), decaying(seed=1), decaying()])
        X[2, 0, 0] = np.inf
        of_batch = jax.grad(lambda X: jax.vmap(jax.checkpoint(loss))(X).sum())
        for gradients in jax.jit(jax.vmap(jax.grad(loss)))(X), jax.jit(of_batch)(X):
            check_gradient(gradients[1], lambda X: linear(reference(X, K)), X[1], 1e-3)
            assert np.isfinite(gradients[0]).all()
            assert np.isnan(gradients[2]).all()

    def test_forward_mode_without_jit(self):
        X, line = decaying((30, 20)), gaussian(30, 20)
        tangents = jax.jvp(lambda X: tuple(jsvd.svd(X, K)), (X,), (line,))[1]
        for i, tangent in enumerate(tangents):
            expected = finite_difference(lambda X, i=i: reference(X, K)[i], X, line)
            assert relative_error(tangent, expected) < 1e-4


def test_operator_closure(x64):
    def loss(L, R):
        return linear(jsvd.svd(jsvd.operator(lambda v: L @ (R @ v), SHAPE, float), K))

    L, R = decaying(dtype=float), np.eye(90) + 0.01 * gaussian(90, 90)
    dL, dR = jax.jit(jax.grad(loss, (0, 1)))(L, R)
    check_gradient(dL, lambda L: linear(reference(L @ R, K)), L)
    check_gradient(dR, lambda R: linear(reference(L @ R, K)), R)


def test_long_matrix():
    X = gaussian(140_001, 4) * np.float32([4, 3, 2, 1])
    C = gaussian(*X.shape, seed=1)
    assert relative_error(low_rank_gradient(X, C, 2), dense_gradient(X, C, 2)) < 1e-4


def test_method_may_change_under_differentiation(monkeypatch):
    def by_purpose(op, settings, sharp, lanes):
        basis = None if sharp else choose.lanczos_basis(91, K, 8, 0)
        return choose.Plan(explicit=True, basis=basis)

    monkeypatch.setattr(choose, "choose", by_purpose)
    X, C = decaying((103, 91)), gaussian(103, 91)
    assert relative_error(low_rank_gradient(X, C, K), dense_gradient(X, C, K)) < 1e-3
