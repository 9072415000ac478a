"""The forward contract, on hard inputs, for every method and every kind of input."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import jsvd
from jsvd._linalg import orthonormalise
from jsvd._solvers.lanczos import Basis, lanczos
from jsvd._solvers.ritz import Goal, Ritz

from oracles import (
    SHAPE,
    K,
    check_rows,
    check_state,
    check_svd,
    check_values,
    decaying,
    embedded,
    exact,
    gaussian,
    hard_matrices,
    planted,
    random_sparse,
    reference,
    using,
)

HARD = hard_matrices(SHAPE, K)
_FULL = jsvd.sparse(scipy.sparse.csr_array(np.ones(SHAPE, np.float32)))
_FREE = jax.jit(lambda X: jsvd.svd(jsvd.operator(lambda v: _times(X, v), X.shape), K))
KINDS = {
    "dense": lambda X: jsvd.svd(X, K),
    "wide": lambda X: jsvd.svd(X.T, K),
    "sparse": lambda X: jsvd.svd(_FULL.with_data(X.ravel()), K),
    "operator": _FREE,
}


def _times(X, v):
    return jnp.matmul(X, v, precision="highest")


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize(
    ("kind", "method"),
    [(kind, method) for kind in ("dense", "wide") for method in ("direct", "gram", "filtered")]
    + [(kind, method) for kind in KINDS for method in ("eigh", "lanczos")],
    indirect=["method"],
)
def test_hard_input(method, kind, name):
    X = HARD[name]
    check_svd(X.T if kind == "wide" else X, KINDS[kind](X))


def test_hard_input_with_optimised_machine_code():
    code = (
        "import jsvd, oracles\n"
        "for X in oracles.hard_matrices((400, 300), 5).values():\n"
        "    oracles.check_svd(X, jsvd.svd(X, 5))"
    )
    env = os.environ | {"XLA_FLAGS": ""}
    subprocess.run([sys.executable, "-c", code], env=env, cwd=Path(__file__).parent, check=True)


def test_random_spectra(method):
    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(st.lists(st.tuples(st.floats(-7, 0), st.integers(1, 11)), min_size=1, max_size=8))
    def check(levels):
        X = planted(np.concatenate([np.full(copies, 10**power) for power, copies in levels]))
        check_svd(X, jsvd.svd(X, K))

    check()


def test_complex_double_precision(method, x64):
    cluster = np.r_[1 + 1e-9 * np.arange(20), np.linspace(0.5, 0, 60)]
    for values in np.arange(1, 91) ** -0.5, np.logspace(0, -40, 16), cluster, [1.0]:
        X = planted(values, SHAPE[::-1], dtype=np.complex128)
        result = jsvd.svd(X, K)
        assert (result.U.dtype, result.s.dtype) == (np.complex128, np.float64)
        check_svd(X, result)


def test_entries_near_underflow(method):
    X = (np.sign(decaying()) * 2e-36).astype(np.float32)
    check_values(jsvd.svd(X, K).s, reference(X, K)[1])


def test_every_method_gives_the_same_signs(method):
    X = decaying()
    for actual, expected in zip(jsvd.svd(X, K), reference(X, K), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-3)
    X = embedded([[1, -1, 1, -1]])
    np.testing.assert_allclose(jsvd.svd(X, K).Vt[0, :4], [0.5, -0.5, 0.5, -0.5], atol=1e-5)


@using("eigh", "gram", "lanczos")
def test_more_copies_than_the_block(method):
    X = scipy.sparse.block_diag([random_sparse((12, 9), 0.5)] * 40, "csr")
    check_svd(X, jsvd.svd(X, 45))


def test_large_flat_spectrum():
    X = gaussian(3000, 1500)
    values = np.sqrt(np.linalg.eigvalsh(X.T.astype(float) @ X))[::-1]
    check_svd(X, jsvd.svd(X, 10), values)


@using("lanczos")
class TestCrowdedValues:
    def test_a_difference_operator(self, method):
        n = 1500
        X = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))
        values = 2 + 2 * np.cos(np.pi * np.arange(1, n + 1) / (n + 1))
        check_svd(X, jsvd.svd(X, 3, tol=1e-6), values)

    @pytest.mark.parametrize("above", [[], [1.001, 30], [1e9, 1e9, 2, 2]])
    def test_a_cluster_larger_than_the_basis(self, method, x64, above):
        values = np.r_[above, np.cos(np.linspace(0, 1, 90) ** 3)][:90]
        X = planted(values, SHAPE[::-1], dtype=np.complex128)
        check_svd(X, result := jsvd.svd(X, K))
        assert result.info.steps < 5000

    def test_a_cluster_that_emerges_in_parts(self, method, x64):
        # The Krylov space is exhausted when only some of a block's copies have converged.
        for rng in map(np.random.default_rng, range(3)):
            tight = 1 - 3e-9 * rng.random(63) - 5e-5 * (np.arange(63) % 3)
            X = planted(np.r_[tight, 0.95 * rng.random(27)], SHAPE[::-1], dtype=np.complex128)
            check_svd(X, jsvd.svd(X, K))

    def test_a_cluster_that_outnumbers_the_free_places(self, method, x64):
        # The second cluster converges first, and its locked values leave the first too little room.
        levels = np.repeat([1, 0.99, 0.89, 0.5], [58, 28, 50, 104])
        spread = np.where(levels == 1, 1e-5, 1e-3) * np.random.default_rng(0).random(240)
        X = planted(levels - spread, (300, 240), dtype=float)
        check_svd(X, jsvd.svd(X, 60))

    def test_a_looser_tolerance_takes_no_more_steps(self, method):
        # Either would pass for copies of one value, and call for a round that looks for more.
        throughout = 1 - 3e-4 * np.arange(40)
        at_the_cut = np.r_[np.linspace(2, 1.2, 28), throughout[:12]]
        for leading, tail, tol in (throughout, 0.98, 1e-3), (at_the_cut, 0.9, 1e-2):
            X = planted(np.r_[leading, np.linspace(tail, 0, 160)], (300, 200))
            loose = jsvd.svd(X, 40, tol=tol)
            assert loose.info.steps <= jsvd.svd(X, 40, tol=1e-4).info.steps
            np.testing.assert_allclose(loose.s, leading, rtol=tol)

    def test_the_polynomial_gives_way(self, method):
        crowded = np.cos(np.linspace(0, 1, 90, dtype=np.float32) ** 3)
        believed = Ritz.unknown(13, 90, np.float32).with_active(
            crowded[:13], *np.zeros((2, 13), "f")
        )
        goal, basis = Goal(jnp.float32(1e-6), jnp.float32(0), K, False), Basis(8, 13, 61, 1, 4)
        inputs = believed, gaussian(90, 8), goal, basis, *np.int32([5000, 30]), np.uint32(0)
        run = jax.jit(lambda A, reserve: lanczos(lambda V: A[:, None] * V, *inputs, reserve))
        assert run(crowded, 0).degree >= 30
        assert run(crowded, 5000).degree == 1
        outcome = run(np.r_[np.float32(5), crowded[1:]], 0)  # a value far above its range
        assert (outcome.settled, outcome.degree) == (False, 1)
        assert np.isfinite(outcome.ritz.vectors).all()


@using("lanczos")
class TestSteepSpectra:
    @pytest.mark.parametrize("kind", KINDS)
    def test_take_one_round(self, method, kind):
        index = np.arange(1.0, 91)
        for values in 0.35**index, index**-3, np.r_[300, 0.7 ** index[:-1]]:
            X = planted(values)
            check_svd(X.T if kind == "wide" else X, result := KINDS[kind](X))
            assert result.info.steps <= 3

    def test_with_rounding_errors_that_add_up(self, method):
        # Repeated columns round alike, which a basis that begins with a random block cannot bear.
        for seed, last in enumerate(np.geomspace(3e-3, 1e-2, 100)):
            values = np.r_[np.geomspace(1, last, K), last / 4]
            X = planted(values, (SHAPE[0], 6), seed).repeat(15, 1)
            check_svd(X, jsvd.svd(X, K))

    def test_above_a_flat_tail(self, method):
        # The SVD of the small factor can leave several times its usual error among close values.
        for seed, level in enumerate(np.geomspace(1.3e-3, 4e-3, 60)):
            values = np.r_[np.linspace(1, 0.3, 1 + seed % 25), level * np.linspace(1, 0.99, 200)]
            check_svd(X := planted(values[:200], (300, 200), seed), jsvd.svd(X, 40))

    def test_below_an_offset_that_leaves_few_digits(self, method):
        # What a left vector keeps of the first comes back in its residual, times s1.
        for seed, offset in enumerate(np.geomspace(6e6, 1.2e7, 60)):
            X = gaussian(300, 200, seed=seed) + np.float32(offset)
            check_svd(X, jsvd.svd(X, 40))


@using("filtered")
def test_filters_on_steep_spectra(method):
    X = planted(0.35 ** np.arange(90))
    check_svd(X, result := jsvd.svd(X, K))
    assert result.info.steps <= 5
    # A filter damps these values, and leaves null vectors that seem to have converged.
    for seed, small in enumerate(np.geomspace(1e-4, 4e-4, 30)):
        X = planted([1, small], seed=seed)
        check_svd(X, jsvd.svd(X, K))


@pytest.mark.parametrize("shape", [(1, 7), (7, 1), (7, 4), (130, 70)])
def test_full_rank(shape):
    X = gaussian(*shape)
    X[:, -1] = X[:, 0]
    check_svd(X, jsvd.svd(X, min(shape)))


@pytest.mark.parametrize("kind", ["tall", "wide", "sparse"])
def test_long_sums(kind):
    X = 0.5 + 0.1 * gaussian(2_000_003, 4) * np.float32([0, 1, 2, 3])
    X[:, 0] = 1
    X = {"tall": X, "wide": X.T, "sparse": scipy.sparse.csr_array(X)}[kind]
    check_svd(X, jsvd.svd(X, 2))


@using("lanczos")
class TestWarmStart:
    def test_finds_a_vector_orthogonal_to_the_start(self, method):
        values = np.r_[np.linspace(10, 6, K), np.linspace(5.9, 1, 85)]
        before = jsvd.svd(embedded(np.diag(values)), K)
        for hidden in 20, 6.02:
            X = embedded(np.diag(np.r_[values[:-1], hidden]))
            check_svd(X, jsvd.svd(X, K, init=before))
            check_svd(X, jsvd.svd(X, K, init=before, max_steps=29))

    def test_from_an_unrelated_matrix(self, method):
        start = jsvd.svd(gaussian(*SHAPE, seed=1), K)
        for X in HARD.values():
            check_svd(X, jsvd.svd(X, K, init=start))
            check_svd(X, jsvd.svd(X, K, init=start, max_steps=29))

    @pytest.mark.parametrize("max_steps", [None, 29])
    def test_from_an_empty_state_is_cold(self, method, max_steps):
        X, empty = decaying(), jsvd.empty_state(SHAPE[1], K)
        warm, cold = jsvd.svd(X, K, init=empty, max_steps=max_steps), jsvd.svd(X, K)
        assert warm.info.steps == cold.info.steps
        np.testing.assert_allclose(warm.Vt, cold.Vt, atol=1e-5)

    def test_improves_one_step(self, method):
        X = decaying().T
        start = jsvd.svd(X + 1e-4 * gaussian(*X.shape), K)
        result = jsvd.svd(X, K, init=start, max_steps=1)
        assert result.info.steps == 1
        np.testing.assert_allclose(result.s, reference(X, K)[1], rtol=1e-3)


class TestFailure:
    @pytest.mark.parametrize("bad", [np.inf, np.nan])
    def test_concrete(self, method, bad):
        X = np.ones(SHAPE, np.float32)
        X[0, 0] = bad
        with pytest.raises(ValueError, match="NaN or Inf"):
            jsvd.svd(X, K)

    @pytest.mark.parametrize(
        ("method", "shape"),
        [("direct", (3, 3)), ("eigh", (3, 3)), ("lanczos", SHAPE)],
        indirect=["method"],
    )
    def test_one_lane(self, method, shape):
        X = np.ones((3, *shape), np.float32)
        X[0, 0, 0], X[2, 1, 1] = np.inf, np.nan
        result = jax.vmap(lambda X: jsvd.svd(X, 2))(X)
        assert result.info.converged.tolist() == [False, True, False]
        assert all(np.isnan(factor[::2]).all() for factor in result)
        check_svd(X[1], jax.tree.map(lambda x: x[1], result))

    @using("lanczos")
    def test_max_steps_gives_the_best_estimate(self, method):
        X = gaussian(*SHAPE)
        errors = []
        for steps in 1, 3, 6:
            result = jsvd.svd(X, K, max_steps=steps)
            assert (result.info.steps, result.info.converged) == (steps, False)
            errors.append(abs(result.s - reference(X, K)[1]).max())
        assert errors[0] > errors[1] > errors[2]

    @using("lanczos")
    def test_default_budget_fails_loudly(self, method, monkeypatch):
        monkeypatch.setattr("jsvd._solvers.rounds.DEFAULT_MAX_STEPS", 2)
        with pytest.raises(ValueError, match="did not converge"):
            jsvd.svdvals(gaussian(101, 91), K)
        assert np.isnan(jax.jit(lambda X: jsvd.svdvals(X, K))(gaussian(101, 91))).all()


class TestStatistics:
    @pytest.mark.parametrize("center", [False, True])
    @using("direct", "lanczos")
    def test_dense(self, method, center):
        for name in sorted(HARD.keys() - {"huge", "tiny"}):
            state, Z = jsvd.fit_transform(HARD[name], K, center=center)
            check_state(HARD[name], state, center)
            np.testing.assert_allclose(Z, jsvd.transform(state, HARD[name]), rtol=1e-5, atol=2e-3)

    def test_weights_repeat_rows(self, method):
        X, weights = decaying() + 3, np.arange(SHAPE[0]) % 4
        repeated = np.repeat(X, weights, 0)
        X[0] = 1e30  # a masked row may hold anything finite
        check_state(repeated, jsvd.fit(X, K, center=True, weights=weights), center=True)

    @pytest.mark.parametrize("convert", [jnp.asarray, scipy.sparse.csr_array])
    @pytest.mark.parametrize("rows", [8, 120])
    def test_weights_on_a_wide_matrix(self, rows, convert):
        X = decaying((rows, 2500), dtype=np.complex64) + 0.01
        for kept in rows, 3:  # the second leaves a rank below k
            weights = np.arange(rows) % 4 / 2 * (np.arange(rows) < kept)
            state, Z = jsvd.fit_transform(convert(X), K, center=True, weights=weights)
            check_state(X, state, True, weights, Z, implicit=convert is not jnp.asarray)

    @pytest.mark.parametrize(("center", "weighted"), [(False, False), (True, False), (True, True)])
    def test_sparse(self, center, weighted):
        X = random_sparse(SHAPE[::-1], dtype=np.complex64 if weighted else np.float32)
        X.data += 1
        weights = np.arange(X.shape[0]) % 3 / 2 if weighted else None
        state, Z = jsvd.fit_transform(X, K, center=center, weights=weights)
        check_state(X, state, center, weights, Z, implicit=True)

    @pytest.mark.parametrize("scale", [1e-20, 1e20])
    @using("lanczos")
    def test_scale(self, method, scale):
        X = decaying()
        plain, scaled = (jsvd.fit_transform(X * np.float32(c), K)[0] for c in (1, scale))
        check_values(scaled.singular_values, reference(X, K)[1] * scale)
        np.testing.assert_allclose(scaled.components, plain.components, atol=1e-3)
        ratios = scaled.explained_variance_ratio, plain.explained_variance_ratio
        np.testing.assert_allclose(*ratios, rtol=1e-3)

    @pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
    def test_far_from_the_origin(self, convert):
        X = gaussian(1_000_000, 4) * np.float32([1, 0.3, 0.1, 0.01]) + np.float32(1e4)
        state, Z = jsvd.fit_transform(convert(X), 4, center=True)
        check_state(X, state, center=True, Z=Z)
        np.testing.assert_allclose(state.components, np.eye(4), atol=5e-3)
        assert state.explained_variance_ratio.sum() <= 1 + 1e-6

    @pytest.mark.parametrize(
        ("shape", "convert", "weighted"),
        [
            ((3000, 20), jnp.asarray, True),
            ((600, 5000), jnp.asarray, False),
            ((8000, 20), scipy.sparse.csr_array, False),
        ],
    )
    def test_many_equal_rows_explain_nothing(self, shape, convert, weighted):
        X = convert(np.tile(gaussian(1, shape[1]), (shape[0], 1)))
        state = jsvd.fit(X, 2, weights=np.full(shape[0], 0.7) if weighted else None)
        np.testing.assert_array_equal(state.explained_variance_ratio, 0)

    def test_variance_is_not_sorted(self):
        state = jsvd.fit([[10, 1], [10, -1], [10, 1], [10, -1]], 2)
        np.testing.assert_allclose(state.singular_values, [20, 2], rtol=1e-6)
        np.testing.assert_allclose(state.explained_variance, [0, 1], atol=1e-6)


def test_eckart_young_mirsky():
    X = decaying()
    best, (U, s, Vt) = np.asarray(jsvd.low_rank(X, K)), reference(X, K)
    discarded = np.linalg.svd(X.astype(float), compute_uv=False)[K:]
    rivals = [
        (U + size * gaussian(*U.shape, seed=seed)) * s @ (Vt + size * gaussian(*Vt.shape, seed=9))
        for size in (1e-3, 1e-2, 1)
        for seed in range(5)
    ]
    assert np.linalg.matrix_rank(best) == K
    for norm, least in ("fro", np.linalg.norm(discarded)), (2, discarded[0]):
        error = np.linalg.norm(X - best, norm)
        np.testing.assert_allclose(error, least, rtol=1e-5)
        assert all(np.linalg.norm(X - rival, norm) >= error * (1 - 1e-6) for rival in rivals)


@using("eigh")
def test_nothing_left_after_the_first_round(method):
    # Equal rows of small integers deflate to zero, or to rounding along the locked vector alone.
    for row in np.random.default_rng(0).integers(-2, 3, (150, 16)):
        for X in np.tile(row, (512, 1)), np.tile(row * (row > 1), (512, 1)):
            check_svd(X, jsvd.svd(X, 6))


@using("eigh", "lanczos")
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_thousands_of_equal_terms_leave_no_false_value(method, dtype):
    for seed in range(4):
        columns = 1 + gaussian(120, 1 + seed % 2, seed=seed, dtype=dtype)
        X = columns.repeat(4096 // columns.shape[1], 1)
        values = np.linalg.svd(exact(X).T, compute_uv=False)  # thirty times as fast as for `X`
        result = jsvd.svd(X, 4)
        check_svd(X, result, values)
        assert np.all(result.s[columns.shape[1] :] <= 3e-7 * values[0])


def test_null_vectors_beside_a_cluster_in_double_precision(x64):
    for seed in range(12):
        X = planted(np.r_[1.003, np.ones(5), np.zeros(27)], (40, 33), seed, float)
        check_svd(X, jsvd.svd(X, 12))


def test_centring_leaves_only_rounding():
    # The Gram matrix of these products is neither symmetric nor semidefinite.
    for row in np.random.default_rng(0).uniform(0.5, 1.5, (10, 7)).astype("f"):
        X = np.tile(row, (300, 1))
        state = jsvd.fit(scipy.sparse.csr_array(X), 3, center=True)
        check_rows(state.components)
        check_values(state.singular_values, np.zeros(3), np.linalg.norm(X))


def test_orthonormal_where_squares_underflow():
    Q = exact(orthonormalise(jnp.asarray(gaussian(200, 8) * 3e-19), jnp.uint32(0)))
    np.testing.assert_allclose(Q.T @ Q, np.eye(8), atol=2e-6)


@using("eigh")
def test_many_rounds_at_large_k(method):
    graded = [np.logspace(0, -decades, 240) for decades in (4, 6, 7.7, 9, 11)]
    deficient = [np.linspace(1, 0.01, rank) for rank in (20, 90, 124)]
    for seed, values in enumerate(graded + deficient):
        X = planted(values, (260, 240), seed)
        check_svd(X, jsvd.svd(X, 130))
    X = gaussian(260, 100) @ gaussian(100, 240, seed=1)
    check_svd(X, jsvd.svd(X, 130))


@using("eigh")
def test_one_eigh_resolves_more_than_a_decade(method):
    for seed, last in enumerate(np.geomspace(0.02, 0.09, 30)):
        X = planted(last ** (np.arange(90) / (K - 1)), seed=seed)
        check_svd(X, result := jsvd.svd(X, K))
        assert result.info.steps == 1 or last < 0.06


@using("eigh")
def test_small_values_behind_a_large_cluster(method):
    # The second round's rounding must be that of one value of the cluster, not of their sum.
    for seed, small in enumerate(np.geomspace(0.003, 0.03, 12)):
        X = planted(np.r_[1, np.full(60, 0.15), np.linspace(1, 0.7, 29) * small], seed=seed)
        check_svd(X, jsvd.svd(X, 70))


def test_large_k_takes_one_checked_svd():
    for name, X in hard_matrices((200, 200), 100).items():
        check_svd(X, result := jsvd.svd(X, 100))
        if jax.default_backend() == "cpu":
            assert result.info.steps == 1 or name in ("constant", "offset")
    # LAPACK alone leaves twice the allowed residual here.
    X = np.tile(1 + gaussian(200, 1), 200)
    check_svd(X, jsvd.svd(X, 100))
    assert np.isnan(jax.vmap(lambda X: jsvd.svdvals(X, 100))(X[None] * np.inf)).all()


@using("lanczos", "eigh")
def test_levels_many_decades_apart(method, x64):
    # Locking the largest values leaves their rounding in every product.
    for seed, (middle, low) in enumerate([(3e-4, 1e-7), (1e-4, 2e-8), (2e-7, 3e-13)]):
        values = np.r_[1, 1, middle, middle / 2, low, np.geomspace(low / 30, low / 40, 85)]
        X = planted(values, seed=seed, dtype=float)
        check_svd(X, KINDS["sparse"](X))


@using("gram")
def test_cluster_at_the_limit_of_one_round(method):
    for seed, low in enumerate(np.linspace(0.06, 0.09, 120)):
        values = np.r_[np.ones(5 + seed % 30), low * np.linspace(1, 0.999, 200)][:200]
        check_svd(X := planted(values, (300, 200), seed), jsvd.svd(X, 40))


@using("lanczos")
def test_basis_stays_orthonormal_in_an_exhausted_space(method):
    # With two distinct values, most blocks are rounding noise. Their errors must not compound.
    for i in range(130):
        values = np.where(np.arange(200) < 10 + i % 25, 1, 0.012) * (1 + i / 150)
        Vt = exact(jsvd.svd(embedded(np.diag(values), (300, 200)), 40).Vt)
        np.testing.assert_allclose(Vt @ Vt.T, np.eye(40), atol=80 * 2.0**-23)


def test_a_deficient_block_keeps_its_span():
    # About one in a hundred has leading columns that are nearly dependent, and not just the last.
    W, basis = gaussian(2000, 200, 6) @ gaussian(2000, 6, 8, seed=1), jnp.zeros((8, 200))
    Q = exact(jax.lax.map(lambda W: orthonormalise(W, jnp.uint32(0), against=basis), W))
    lost = np.linalg.norm(W - Q @ (Q.mT @ W), axis=(1, 2)) / np.linalg.norm(W, axis=(1, 2))
    assert lost.max() < 15 * 2.0**-23
