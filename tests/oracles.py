"""Test matrices, and the contract checked against float64 NumPy."""

import contextlib

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

# Most tests share one shape and rank, and so one compiled program for each method.
SHAPE, K = (120, 90), 5


def using(*methods):
    return pytest.mark.parametrize("method", methods, indirect=True)


def gaussian(*shape, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        X = X + 1j * rng.standard_normal(shape)
    return X.astype(dtype)


def planted(values, shape=SHAPE, seed=0, dtype=np.float32):
    """Return a matrix with random singular vectors and the given singular values."""
    exact = np.result_type(dtype, np.float64)
    U, V = (
        np.linalg.qr(gaussian(size, len(values), seed=2 * seed + i, dtype=exact))[0]
        for i, size in enumerate(shape)
    )
    return ((U * np.asarray(values)) @ V.conj().T).astype(dtype)


def decaying(shape=SHAPE, **options):
    return planted(np.arange(1, min(shape) + 1) ** -0.5, shape, **options)


def embedded(block, shape=SHAPE):
    """Pad a small matrix with zeros, so that the iterative methods can take it."""
    block = np.asarray(block, np.float32)
    return np.pad(block, [(0, a - b) for a, b in zip(shape, block.shape, strict=True)])


def hard_matrices(shape, k):
    """Return, by name, the kinds of matrix that break other solvers."""
    (m, n), side = shape, min(shape)
    graded = np.r_[np.logspace(0, -5, k), np.logspace(-5.1, -6, 40)]
    return {
        "decaying": decaying(shape),
        "flat": gaussian(*shape),
        "graded": planted(graded[:side], shape),
        "offset": gaussian(*shape) + 1000,
        "rank two": planted([2, 1], shape),
        "constant": np.full(shape, 0.1, np.float32),
        "zeros": np.zeros(shape, np.float32),
        "identity": np.eye(*shape, dtype=np.float32),
        "spike": planted(np.r_[1.001, np.ones(side - 1)], shape),
        "one row": embedded(gaussian(1, n), shape),
        "one column": embedded(gaussian(m, 1), shape),
        "tiny": decaying(shape) * np.float32(1e-20),
        "huge": decaying(shape) * np.float32(1e20),
    }


def random_sparse(shape=SHAPE, density=0.1, seed=0, dtype=np.float32):
    mask = np.random.default_rng(seed + 1000).random(shape) < density
    return scipy.sparse.csr_array(gaussian(*shape, seed=seed, dtype=dtype) * mask)


def exact(X):
    X = X.toarray() if scipy.sparse.issparse(X) else np.asarray(X)
    return X.astype(complex if X.dtype.kind == "c" else float)


def reference(X, k):
    """Return the truncated SVD in float64, with the contract's signs."""
    U, s, Vt = np.linalg.svd(exact(X), full_matrices=False)
    pivots = _pivots(Vt[:k])
    phase = pivots / abs(pivots)
    return U[:, :k] * phase, s[:k], Vt[:k] / phase[:, None]


def _pivots(Vt):
    size = abs(Vt)
    return Vt[np.arange(len(Vt)), np.argmax(size >= (1 - 1e-4) * size.max(1, keepdims=True), 1)]


def check_values(s, expected, s1=None):
    eps = float(np.finfo(s.dtype).eps)
    s, s1 = exact(s), expected[0] if s1 is None else s1
    assert np.all(np.diff(s) <= 0)
    relative = 1e-4 if eps > 1e-10 else 1e-10
    np.testing.assert_allclose(s, expected, rtol=relative, atol=50 * eps * s1)


def check_rows(Vt):
    eps = np.finfo(Vt.dtype).eps
    Vt = exact(Vt)
    np.testing.assert_allclose(Vt @ Vt.conj().T, np.eye(len(Vt)), atol=300 * eps)


def check_svd(X, result, values=None):
    """Check every promise about values, vectors, residuals and signs."""
    X = X.astype(np.result_type(X.dtype, float)) if scipy.sparse.issparse(X) else exact(X)
    k, eps = len(result.s), float(np.finfo(result.s.dtype).eps)
    values = np.linalg.svd(exact(X), compute_uv=False) if values is None else np.asarray(values)
    assert result.info.converged
    check_values(result.s, values[:k])
    check_rows(result.U.T)
    check_rows(result.Vt)
    U, s, Vt = map(exact, result)
    assert (U.shape, Vt.shape) == ((X.shape[0], k), (k, X.shape[1]))
    V = Vt.conj().T
    # The promise is "about 10 eps s1", taken here as within a factor of two.
    bound = (1e-4 if eps > 1e-10 else 1e-8) * s + 20 * eps * values[0]
    for residual in X @ V - U * s, X.conj().T @ U - V * s:
        assert np.all(np.linalg.norm(residual, axis=0) <= bound)
    pivots = _pivots(Vt)
    assert np.all(pivots.real > 0)
    np.testing.assert_allclose(pivots.imag, 0, atol=10 * eps)


def check_state(X, state, center=False, weights=None, Z=None, implicit=False):
    """Check a state, and the projection `Z`. With `implicit` centring, s1 is the uncentred one."""
    X, k = exact(X), len(state.components)
    weights = np.ones(len(X)) if weights is None else exact(weights)
    mean = np.average(X, 0, weights)
    Y = X - center * mean
    values = np.linalg.svd(np.sqrt(weights)[:, None] * Y, compute_uv=False)
    s1 = np.linalg.norm(np.sqrt(weights)[:, None] * X, 2) if implicit else values[0]
    check_values(state.singular_values, values[:k], s1)
    check_rows(state.components)
    projected = Y @ exact(state.components).conj().T
    check_values(state.singular_values, np.sqrt(weights @ abs(projected) ** 2), s1)

    def variance(A):
        return np.average(abs(A - np.average(A, 0, weights)) ** 2, 0, weights)

    total, along = variance(X).sum(), variance(projected)
    constant = np.all(X[weights > 0] == X[weights > 0][0])
    along, ratio = (0 * along, 0 * along) if constant else (along, along / total)
    np.testing.assert_allclose(state.explained_variance, along, rtol=1e-3, atol=1e-6 * total)
    np.testing.assert_allclose(state.explained_variance_ratio, ratio, rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(state.mean, center * mean, rtol=1e-6, atol=1e-6 * total**0.5)
    np.testing.assert_allclose(state.n_samples, weights.sum(), rtol=1e-6)
    if Z is not None:
        expected = (X - exact(state.mean)) @ exact(state.components).conj().T
        assert relative_error(Z, expected) < 1e-5


def relative_error(actual, expected):
    return np.linalg.norm(exact(actual) - exact(expected)) / np.linalg.norm(exact(expected))


def finite_difference(f, X, direction, step=1e-6):
    X, direction = exact(X), exact(direction)
    return (f(X + step * direction) - f(X - step * direction)) / (2 * step)


def dense_gradient(X, C, k):
    """Return the gradient of `sum(C * X_k)` by autodiff of the full SVD, in float64."""
    with jax.enable_x64():
        return np.asarray(_dense_gradient(exact(X), exact(C), k))


@jax.jit(static_argnums=2)
@jax.grad
def _dense_gradient(X, C, k):
    U, s, Vt = jnp.linalg.svd(X, full_matrices=False)
    return jnp.sum(C * (U[:, :k] * s[:k] @ Vt[:k]))


def largest_array(f, *args):
    """Return the most entries that any array has in the traced program of `f`."""

    def sizes(jaxpr):
        for equation in jaxpr.eqns:
            yield from (getattr(v.aval, "size", 0) for v in equation.outvars)
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from sizes(inner)

    return max(sizes(jax.make_jaxpr(f)(*args).jaxpr))


@contextlib.contextmanager
def compilations():
    """Yield a list that gets an entry for each program compiled inside the block."""
    seen = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
